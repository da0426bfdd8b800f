"""Make the installed vLLM believe in a GPU and its compiled libraries. Nothing else is pretended.

`pretend` must run before vLLM's layers are imported, and once in a process.
"""

import sys
import traceback
from collections.abc import Callable
from functools import cache
from importlib import import_module, reload
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
import wrapt
from torch.overrides import TorchFunctionMode

CAPABILITY = {
    "a100": (8, 0),
    "a10": (8, 6),
    "l40s": (8, 9),
    "rtx5090": (12, 0),
    "dgxspark": (12, 1),
    "b200": (10, 0),
    "h100": (9, 0),
    "mi300x": (9, 4),
    "mi355x": (9, 5),
}
GFX = {"mi300x": "gfx942", "mi355x": "gfx950"}
VLLM_BINARIES = ("vllm._C", "vllm._moe_C", "vllm._qutlass_C", "vllm._rocm_C", "vllm._flash")
LIBRARIES = ("quark", "deep_ep", "flashinfer.comm")
ROCM_LIBRARIES = ("aiter", "amdsmi", "mori")
CUDA_LIBRARIES = ("b12x", "deep_gemm", "nixl_ep", "vllm.vllm_flash_attn")
_FACTORIES = (torch.full, torch.arange, torch.ones, torch.tensor)
_READERS = (
    "moepad.",
    "vllm.model_executor.models.transformers.causal",
    "vllm.model_executor.layers.quantization.moe_wna16",
)
"""These ask for the CPU only where they read what they compute."""


class _Library(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, MagicMock(name=f"{self.__name__}.{name}"))
        return getattr(self, name)


class _Libraries:
    """An import hook that supplies empty libraries."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        ours = any(name == each or name.startswith(each + ".") for each in self.names)
        if ours or name.startswith(VLLM_BINARIES):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Library(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def _caller() -> str:
    """The module that has called torch."""
    modules = (
        str(frame.f_globals["__name__"]) for frame, _ in traceback.walk_stack(sys._getframe(2))
    )
    return next(name for name in modules if not name.startswith("torch"))


class ConvertingOnMeta(TorchFunctionMode):
    """Lets vLLM convert weights that have no values: whatever it asks of them is true."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in (torch.Tensor.cuda, torch.distributed.all_reduce):
            return args[0]
        if func is torch.allclose or func is torch.equal:
            return True
        if func in (torch.Tensor.item, torch.Tensor.__bool__) and args[0].is_meta:
            return True
        if func in _FACTORIES and _caller().endswith("_map_manager"):
            kwargs["device"] = "cpu"  # the map of a rank's experts is read back
        elif kwargs.get("device") is not None and not _caller().startswith(_READERS):
            kwargs["device"] = "meta"
        return func(*args, **kwargs)


_card = SimpleNamespace(multi_processor_count=128, total_memory=2**37)


def _module(name: str) -> Any:
    return import_module(name)


def _describe(gpu: str) -> None:
    _card.name, _card.gcnArchName = gpu, GFX.get(gpu)
    _card.major, _card.minor = CAPABILITY[gpu]


def _register_fake(op: Any, *args: Any, real: Any = torch.library.register_fake, **kw: Any) -> Any:
    absent = isinstance(op, str) and op.startswith("_C::")
    return (lambda function: function) if absent else real(op, *args, **kw)


def pretend(gpu: str) -> None:
    rocm = gpu in GFX
    _describe(gpu)
    sys.meta_path.insert(0, _Libraries(LIBRARIES + (ROCM_LIBRARIES if rocm else CUDA_LIBRARIES)))
    for owner, name, value in (
        (torch.cuda, "get_device_properties", lambda *_: _card),
        (torch.cuda, "current_device", lambda: 0),
        (torch.accelerator, "current_device_index", lambda: 0),
        (torch.cuda, "Stream", MagicMock),
        (torch.cuda, "Event", MagicMock),
        (torch, "Event", MagicMock),
        (torch.ops, "_C", _Library("_C")),
        (torch.ops, "_flashkda_C", SimpleNamespace(get_workspace_size=lambda *_, **__: 1)),
        (torch.library, "register_fake", _register_fake),
        (_module("torch.fx.experimental._config"), "meta_nonzero_assume_all_nonzero", True),
    ):
        setattr(owner, name, value)
    if rocm:
        _module("amdsmi").amdsmi_get_processor_handles.return_value = []
    else:
        _module("nixl_ep").topk_idx_t = torch.int64

    platforms = _module("vllm.platforms")
    # The vendor's module itself asks for the current platform while it is imported.
    platform = platforms._current_platform = platforms.interface.UnspecifiedPlatform()
    module = _module("vllm.platforms.rocm" if rocm else "vllm.platforms.cuda")
    real = module.RocmPlatform if rocm else module.NonNvmlCudaPlatform
    capability = platforms.interface.DeviceCapability
    real.get_device_capability = classmethod(lambda *_, **__: capability(_card.major, _card.minor))
    real.get_device_name = classmethod(lambda *_, **__: _card.name)
    real.device_count = classmethod(lambda _: 8)
    platform.__class__ = real
    if rocm:
        # Mamba's ROCm kernels use a part of Triton that vLLM's placeholder for it lacks.
        vars(_module("vllm.triton_utils").tl).setdefault("core", MagicMock())
        # vLLM reads this signature to tell a recent AITER.
        _module("aiter.fused_moe").fused_moe = lambda gate_mode: None
        wrapt.register_post_import_hook(  # Through 0.30 it looks for one of AITER's files.
            lambda module: vars(module).update(is_aiter_mxfp8_moe_available=lambda: True),
            "vllm.model_executor.layers.fused_moe.experts.aiter_mxfp8_moe",
        )
    else:
        _find_cuda_libraries()


def switch(gpu: str) -> None:
    """Change to another GPU of the same vendor."""
    same = _card.name == gpu
    _describe(gpu)
    if gpu in GFX and not same:
        reload(sys.modules["vllm.platforms.rocm"])


def read_variables() -> None:
    """Have vLLM forget what it made of the environment and the GPU."""
    _module("vllm._aiter_ops").rocm_aiter_ops.refresh_env_variables()
    for name in ("vllm.utils.deep_gemm", "vllm.config.parallel"):
        for value in vars(_module(name)).values():
            if isinstance(value, type(cache(id))):
                value.cache_clear()


def install_quark(there: bool) -> None:
    emulation = _module("vllm.model_executor.layers.fused_moe.experts.ocp_mx_emulation_moe")
    emulation.has_quark = lambda: there


def _marlin_repack(*_: object, size_k: int, size_n: int, num_bits: int, **__: object) -> Any:
    return torch.empty(size_k // 16, size_n * num_bits // 2, dtype=torch.int32)


def _find_cuda_libraries() -> None:
    flashinfer = _module("vllm.utils.flashinfer")
    for name in dir(flashinfer):
        if name.startswith("has_flashinfer"):
            setattr(flashinfer, name, lambda *_, **__: True)
    _module("vllm.utils.import_utils").has_deep_ep_v2 = lambda: True
    ops = _module("vllm._custom_ops")
    ops.mxfp4_experts_quant_supported = lambda capability: capability >= 100
    ops.cutlass_group_gemm_supported = lambda capability: 90 <= capability < 110
    ops.gptq_marlin_repack = _marlin_repack
    _module("flashinfer").nvfp4_block_scale_interleave = torch.flatten
