"""Sizes that a backend cannot take and vLLM does not pad. A row with a fix's id is mended."""

from collections.abc import Callable
from typing import NamedTuple

from moepad.preflight.backend import refines_blocks
from moepad.preflight.faults import Severity
from moepad.preflight.sizes import Layer

VLLM = "https://github.com/vllm-project/vllm"
AITER = "https://github.com/ROCm/aiter"
FLASHINFER = "https://github.com/flashinfer-ai/flashinfer"


class Limit(NamedTuple):
    id: str
    formats: str
    backends: str
    """In the notation of `releases.listed`, as for `formats`. Empty: every backend."""
    multiple: int
    symptom: str
    upstream: str
    severity: Severity = "error"
    when: Callable[[Layer], bool] = lambda _: True
    axis: str = "intermediate"
    in_python: bool = False
    """Python code raises, so the release sweep sees it. Other limits live in a kernel."""

    def breach(self, layer: Layer) -> str | None:
        d, size = layer.d, getattr(layer.allocated, self.axis)
        if self.backends and not d.has(layer.backend.name, self.backends):
            return None
        if not d.has(d.quant.format, self.formats) or not size % self.multiple:
            return None
        detail = f"the {self.axis} size on a rank, {size}, is no multiple of {self.multiple}"
        return detail if self.when(layer) else None


def _gated(layer: Layer) -> bool:
    return layer.d.model.gated


def _beyond_ck_tile(layer: Layer) -> bool:
    """AITER's CK kernels tile by 64 up to 192 columns, and by 128 above."""
    return layer.allocated.intermediate not in (64, 192)


NO_GEMM = "AITER stops with `device_gemm ... does not support this GEMM problem`"
NO_THREAD_CONFIG = "Marlin stops while repacking, or on the first batch: `Invalid thread config`"
UNPADDED_MXFP4 = "compressed-tensors MXFP4 experts are not padded, and "
CT_MXFP4 = (
    f"{VLLM}/blob/main/vllm/model_executor/layers/quantization/compressed_tensors/"
    "compressed_tensors_moe/compressed_tensors_moe_w4a4_mxfp4.py"
)
_CUTLASS_MXFP4 = Limit(
    "cutlass-mxfp4-alignment",
    "mxfp4 mxfp4-a8",
    "CUTLASS_MXFP4_MXFP4",
    128,
    UNPADDED_MXFP4 + "CUTLASS's scale layout fails after loading",
    CT_MXFP4,
    in_python=True,
)
_MARLIN_MXFP4 = Limit(
    "marlin-alignment",
    "mxfp4 mxfp4-a8",
    "MARLIN",
    64,
    UNPADDED_MXFP4 + NO_THREAD_CONFIG,
    f"{VLLM}/issues/38022",
)

LIMITS = (
    Limit(
        "fp8-block-split",
        "fp8-block",
        "",
        128,
        "vLLM refuses to start: `... is not divisible by weight quantization block_n = 128`",
        f"{VLLM}/issues/54178",
        when=lambda layer: not refines_blocks(layer.d),
        in_python=True,
    ),
    Limit(
        "nvfp4-gated-alignment",
        "nvfp4",
        "FLASHINFER_CUTLASS VLLM_CUTLASS FLASHINFER_CUTEDSL_BATCHED FLASHINFER_CUTEDSL@24-31",
        64,
        "vLLM stops once the weights have loaded: it cannot pad gated NVFP4 for this backend",
        f"{VLLM}/issues/57125",
        when=_gated,
        in_python=True,
    ),
    Limit(
        "gate-up-padding",
        "nvfp4",
        "FLASHINFER_TRTLLM@24-25",
        64,
        "FlashInfer stops once the weights have loaded: `assert M % 128 == 0`",
        f"{VLLM}/issues/46879",
        in_python=True,
    ),
    Limit(
        "cutedsl-alignment",
        "nvfp4",
        "FLASHINFER_CUTEDSL@27-31",
        128,
        "ungated experts reach CuteDSL without the padding that vLLM gives them from 0.32",
        f"{VLLM}/blob/main/vllm/model_executor/layers/quantization/utils/flashinfer_fp4_moe.py",
        "warning",
        when=lambda layer: not _gated(layer),
    ),
    _CUTLASS_MXFP4,
    _CUTLASS_MXFP4._replace(axis="hidden"),
    _MARLIN_MXFP4,
    _MARLIN_MXFP4._replace(multiple=128, when=lambda layer: layer.allocated.hidden % 128 != 0),
    _MARLIN_MXFP4._replace(axis="hidden"),
    Limit(
        "marlin-alignment",
        "fp8-static fp8-dynamic fp8-channel",
        "MARLIN",
        64,
        NO_THREAD_CONFIG,
        f"{VLLM}/issues/28363",
    ),
    Limit(
        "trtllm-bf16-alignment",
        "bf16",
        "FLASHINFER_TRTLLM",
        128,
        "FlashInfer stops after loading: `the second dimension of weights must be a multiple "
        "of 128`",
        f"{FLASHINFER}/blob/main/csrc/trtllm_fused_moe_kernel_launcher.cu",
    ),
    Limit(
        "flashinfer-cutlass-hang",
        "bf16",
        "FLASHINFER_CUTLASS",
        128,
        "start-up is reported to hang after torch.compile, with no error",
        f"{VLLM}/pull/51492",
        "warning",
        when=lambda layer: layer.d.gpu.chip == "sm100",
    ),
    Limit(
        "aiter-alignment",
        "bf16",
        "AITER",
        128,
        NO_GEMM,
        f"{AITER}/issues/5444",
        when=_beyond_ck_tile,
    ),
    Limit(
        "aiter-alignment",
        "fp8-static fp8-dynamic fp8-channel",
        "AITER",
        128,
        f"if it picks its CK kernels, {NO_GEMM}",
        f"{AITER}/issues/5413",
        "warning",
        when=_beyond_ck_tile,
    ),
    Limit(
        "aiter-scale-layout",
        "mxfp4 mxfp4-a4 mxfp4-a8",
        "AITER_MXFP4_BF16 AITER_MXFP4_MXFP4",
        256,
        "an AITER older than the one that vLLM pins can misread the scales at this size",
        f"{VLLM}/pull/55104",
        "note",
    ),
)
