"""Lets the installed FlashInfer's own Python run without a B200, by replacing what it compiles."""

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch

from moepad.matrix.standins import flashinfer_absent, labels, trtllm_launcher, trtllm_layout
from moepad.matrix.standins.usage import held_to, replace_everywhere, require, stand_in
from moepad.shared.padding import round_up


@stand_in(labels.MXFP8_QUANTISER)
def mxfp8_quantize(
    states: torch.Tensor, is_sf_swizzled_layout: bool = True, alignment: int = 32, **_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    require(not is_sf_swizzled_layout, "the stand-in models only linear scales")
    missing = round_up(states.shape[1], alignment) - states.shape[1]
    groups = torch.nn.functional.pad(states.float(), (0, missing)).unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(min=-126)
    quantised = (groups / exponents.exp2()).flatten(1).to(torch.float8_e4m3fn)
    return quantised, (exponents + 127).to(torch.uint8).flatten()


class _CompiledModule:
    """FlashInfer looks up launchers that no case calls, so only a call of one is refused."""

    def __init__(self) -> None:
        sources = import_module("flashinfer.jit.env").FLASHINFER_CSRC_DIR
        self._names = trtllm_launcher.parameter_names(
            sources / "trtllm_fused_moe_kernel_launcher.cu"
        )

    def trtllm_fp4_block_scale_moe(self, *values: Any) -> Any:
        return trtllm_launcher.launch(**dict(zip(self._names, values, strict=True)))

    def __getattr__(self, name: str) -> Any:
        return lambda *_: require(False, f"FlashInfer's compiled {name} has no stand-in")


def _replace_compiled_module() -> None:
    built = SimpleNamespace(
        build_and_load=_CompiledModule, get_library_path=str, get_library_paths=list
    )
    core = vars(import_module("flashinfer.fused_moe.core"))
    core.update(
        gen_trtllm_gen_fused_moe_sm100_module=lambda **_: built,
        setup_cubin_loader=lambda path: None,
        _device_support_moe_pdl=lambda device: False,
    )
    # Later releases ask the GPU whether it is a Rubin, to choose the module.
    if for_chip := core.get("_get_trtllm_moe_sm100_module_impl"):
        core["get_trtllm_moe_sm100_module"] = partial(for_chip, enable_rubin=False)


def install() -> None:
    from vllm.utils import flashinfer as vllm_flashinfer

    if find_spec("flashinfer") is None:
        flashinfer_absent.install()
    else:
        _replace_compiled_module()
    import_module("flashinfer.fp4_quantization")
    interleave = trtllm_layout.block_scale_interleave
    for module, name, replacement in (
        ("flashinfer", "mxfp8_quantize", mxfp8_quantize),
        ("flashinfer", "nvfp4_block_scale_interleave", interleave),
        ("flashinfer.fp4_quantization", "nvfp4_block_scale_interleave", interleave),
    ):
        owner = sys.modules[module]
        setattr(owner, name, held_to(getattr(owner, name, None), replacement))
    for name in ("", "_trtllm_fused_moe", "_cutlass_fused_moe"):
        if check := getattr(vllm_flashinfer, f"has_flashinfer{name}", None):
            replace_everywhere(check, lambda: True)
