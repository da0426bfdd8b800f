"""Turns a process into a rank of the cpu or gpu lane."""

import contextlib
import functools
import sys
from importlib import import_module
from typing import Any

import wrapt

from moepad.harness.spec import Vendor
from moepad.matrix.standins import labels
from moepad.shared.layers import FUSED_MOE
from moepad.shared.registry import FIX_MODULES

_SLOW_IMPORTS = (
    "flashinfer",
    "moepad.matrix.standins.aiter",
    "moepad.matrix.standins.communicator",
    "moepad.matrix.standins.flashinfer",
    "vllm.model_executor.model_loader",
    "vllm.model_executor.models.gpt_oss",
    "vllm.model_executor.models.mixtral",
    "vllm.models.deepseek_v41",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.lora.layers.fused_moe",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.executor.uniproc_executor",
    f"{FUSED_MOE}.experts.trtllm_mxfp4_moe",
)


@functools.cache
def _import_moe_code() -> None:
    """Before the platform pretends, since some modules probe compiled ops as they load."""
    import_module(FUSED_MOE)
    quantization = import_module("vllm.model_executor.layers.quantization")
    for scheme in quantization.QUANTIZATION_METHODS:
        with contextlib.suppress(ImportError):
            quantization.get_quantization_config(scheme)


def preload_vllm(gpu: bool, *more: str) -> None:
    """Choose the platform and do the imports that all ranks share. Loads no plugin."""

    def choose(platforms: Any) -> None:
        from moepad.matrix.standins.platform import GpuLayerPlatform, LayerPlatform

        platforms._current_platform = GpuLayerPlatform() if gpu else LayerPlatform()

    # From a hook, since in some releases `import vllm` already asks for the platform.
    wrapt.register_post_import_hook(choose, "vllm.platforms")
    if gpu:  # Importing FlashInfer touches the GPU, after which this process could not fork.
        sys.modules["flashinfer"] = None  # type: ignore[assignment]
    _import_moe_code()
    for name in (*_SLOW_IMPORTS, *FIX_MODULES.values(), "moepad.guard", *more):
        with contextlib.suppress(ImportError, AttributeError):  # a case that needs it will say so
            import_module(name)
    import_module("moepad.matrix.standins.ops").install(gpu)
    if gpu:
        del sys.modules["flashinfer"]


def install(vendor: Vendor, *, gpu: bool = False, mended_aiter: bool = False) -> None:
    from moepad.matrix.standins import ops, usage
    from moepad.matrix.standins.platform import Pretence

    _import_moe_code()
    Pretence.vendor = vendor
    usage.used.add(labels.IDENTITY)
    ops.install(gpu)
    if vendor == "amd":
        with usage.installing("AITER"):
            import_module(f"{__package__}.aiter").install(mended_aiter)
    else:
        with usage.installing("FlashInfer", lambda case: not case.in_vllm):
            import_module(f"{__package__}.flashinfer").install()
