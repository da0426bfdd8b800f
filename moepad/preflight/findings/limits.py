"""Sizes that a backend cannot take and vLLM does not pad. `align-shards` mends those that crash."""

from typing import NamedTuple

from moepad.preflight.findings.faults import Severity
from moepad.preflight.names import Axis, Backend, Chip, Format, Method, Names
from moepad.preflight.rules.backend import refines_blocks
from moepad.preflight.rules.condition import ALWAYS, GATED, UNGATED, Condition
from moepad.preflight.rules.sizes import StockLayer, all2all_hidden
from moepad.shared.alignment import CK_SIZES
from moepad.shared.signs import IN_MOE, Sign

VLLM = "https://github.com/vllm-project/vllm"
AITER = "https://github.com/ROCm/aiter"
FLASHINFER = "https://github.com/flashinfer-ai/flashinfer"


class Limit(NamedTuple):
    id: str
    formats: Names[Format]
    backends: Names[Backend]
    """Empty: every backend."""
    multiple: int
    symptom: str
    upstream: str
    severity: Severity = "error"
    when: Condition = ALWAYS
    spared: tuple[int, ...] = ()
    """Sizes that work although they are no multiple."""
    axis: Axis = Axis.INTERMEDIATE
    in_python: bool = False
    """Python code raises, so the release sweep sees it. Other limits live in a kernel."""
    signs: tuple[Sign, ...] = ()
    as_created: bool = False
    """It strikes before a backend pads its own copy."""

    def breach(self, layer: StockLayer) -> str | None:
        d, size = layer.d, getattr(layer.created if self.as_created else layer.allocated, self.axis)
        if self.backends and not d.has(layer.backend.name, self.backends):
            return None
        if not d.has(d.quant.format, self.formats) or not size % self.multiple:
            return None
        detail = f"the {self.axis} size on a rank, {size}, is no multiple of {self.multiple}"
        return detail if size not in self.spared and self.when.holds(d) else None


CUT_BLOCKS = Condition(
    "vLLM cannot refine the blocks",
    lambda d: not refines_blocks(d) and d.quant.method is not Method.AT_LOAD,
)
BLACKWELL = Condition("Blackwell", lambda d: d.gpu.chip is Chip.SM100)
ODD_HIDDEN = Condition("hidden is no multiple of 128", lambda d: all2all_hidden(d) % 128 != 0)
NO_GEMM = "AITER stops with `device_gemm ... does not support this GEMM problem`"
NO_THREAD_CONFIG = "Marlin stops while repacking, or on the first batch: `Invalid thread config`"
UNPADDED_MXFP4 = "compressed-tensors MXFP4 experts are not padded, and "
CT_MXFP4 = (
    f"{VLLM}/blob/main/vllm/model_executor/layers/quantization/compressed_tensors/"
    "compressed_tensors_moe/compressed_tensors_moe_w4a4_mxfp4.py"
)
_CUTLASS_MXFP4 = Limit(
    "cutlass-mxfp4-alignment",
    (Format.MXFP4, Format.MXFP4_A8),
    (Backend.CUTLASS_MXFP4_MXFP4,),
    128,
    UNPADDED_MXFP4 + "CUTLASS's scale layout fails after loading",
    CT_MXFP4,
    in_python=True,
)
_MARLIN_MXFP4 = Limit(
    "marlin-alignment",
    (Format.MXFP4, Format.MXFP4_A8),
    (Backend.MARLIN,),
    64,
    UNPADDED_MXFP4 + NO_THREAD_CONFIG,
    f"{VLLM}/issues/38022",
    signs=(
        Sign("Invalid thread config", after=IN_MOE + "|MKN = .*top_k"),
        Sign("is not divisible by tile_", after=IN_MOE),
        Sign("is invalid for input of size", after="_moe_layer_for_marlin"),
    ),
)
_MARLIN_OTHERS = Limit(
    "marlin-alignment",
    (
        Format.FP8_STATIC,
        Format.FP8_DYNAMIC,
        Format.FP8_CHANNEL,
        Format.MXFP8,
        Format.INT4,
        Format.INT8,
    ),
    (Backend.MARLIN,),
    64,
    NO_THREAD_CONFIG,
    f"{VLLM}/issues/28363",
)

LIMITS = (
    Limit(
        "fp8-block-split",
        (Format.FP8_BLOCK,),
        (),
        128,
        "vLLM refuses to start: `... is not divisible by weight quantization block_n = 128`",
        f"{VLLM}/issues/54178",
        when=CUT_BLOCKS,
        in_python=True,
        signs=(
            Sign("is not divisible by weight quantization block_", "gate's and up's|down's weight"),
        ),
    ),
    Limit(
        "nvfp4-gated-alignment",
        (Format.NVFP4,),
        (
            Backend.FLASHINFER_CUTLASS,
            Backend.VLLM_CUTLASS,
            Backend.FLASHINFER_CUTEDSL_BATCHED,
            Backend.FLASHINFER_CUTEDSL.through(31),
        ),
        64,
        "vLLM stops once the weights have loaded: it cannot pad gated NVFP4 for this backend",
        f"{VLLM}/issues/57125",
        when=GATED,
        in_python=True,
        signs=(Sign("Intermediate size padding for w1 and w3"),),
    ),
    Limit(
        "nvfp4-at-load",
        (Format.NVFP4,),
        (),
        16,
        "vLLM stops as it quantises: `last dim must be a multiple of 16`",
        f"{VLLM}/blob/main/vllm/model_executor/layers/quantization/online/nvfp4.py",
        when=Condition("quantised at load", lambda d: d.quant.method is Method.AT_LOAD),
        signs=(Sign("last dim must be a multiple of 16", after="_quantize_moe_weight_to_nvfp4"),),
        as_created=True,
    ),
    Limit(
        "gate-up-padding",
        (Format.NVFP4,),
        (Backend.FLASHINFER_TRTLLM.through(25),),
        64,
        "FlashInfer stops once the weights have loaded: `assert M % 128 == 0`",
        f"{VLLM}/issues/46879",
        in_python=True,
    ),
    Limit(
        "cutedsl-alignment",
        (Format.NVFP4,),
        (Backend.FLASHINFER_CUTEDSL.between(27, 31),),
        128,
        "ungated experts reach CuteDSL without the padding that vLLM gives them from 0.32",
        f"{VLLM}/blob/main/vllm/model_executor/layers/quantization/utils/flashinfer_fp4_moe.py",
        "warning",
        when=UNGATED,
    ),
    _CUTLASS_MXFP4,
    _CUTLASS_MXFP4._replace(axis=Axis.HIDDEN),
    _MARLIN_MXFP4,
    _MARLIN_MXFP4._replace(multiple=128, when=ODD_HIDDEN),
    _MARLIN_MXFP4._replace(axis=Axis.HIDDEN),
    _MARLIN_OTHERS,
    _MARLIN_OTHERS._replace(multiple=128, when=ODD_HIDDEN),
    _MARLIN_OTHERS._replace(axis=Axis.HIDDEN),
    Limit(
        "mxfp8-alignment",
        (Format.MXFP8,),
        (Backend.FLASHINFER_TRTLLM, Backend.DEEPGEMM, Backend.AITER_MXFP8),
        128,
        "vLLM does not pad MXFP8 for this kernel, whose scales come in tiles of 128",
        f"{VLLM}/blob/main/vllm/model_executor/layers/fused_moe/oracle/mxfp8.py",
        "warning",
    ),
    Limit(
        "cutlass-fp8-alignment",
        (Format.FP8_STATIC, Format.FP8_DYNAMIC, Format.FP8_CHANNEL),
        (Backend.VLLM_CUTLASS, Backend.BATCHED_VLLM_CUTLASS),
        16,
        "the first large batch stops with `CUDA error: misaligned address`",
        f"{VLLM}/blob/main/vllm/model_executor/layers/fused_moe/experts/cutlass_moe.py",
        signs=(Sign("misaligned address", after="cutlass_moe|Cutlass"),),
    ),
    Limit(
        "triton-mxfp4-alignment",
        (Format.MXFP4, Format.MXFP4_A4, Format.MXFP4_A8),
        (Backend.TRITON_UNFUSED,),
        128,
        "Triton stops on the first batch with `CompileTimeAssertionFailure`",
        f"{VLLM}/blob/main/vllm/model_executor/layers/fused_moe/oracle/mxfp4.py",
        when=Condition("a shard of at most 64", lambda d: d.shard <= 64),
        signs=(Sign("CompileTimeAssertionFailure", after="triton_kernels_moe"),),
    ),
    Limit(
        "trtllm-bf16-alignment",
        (Format.BF16,),
        (Backend.FLASHINFER_TRTLLM,),
        128,
        "FlashInfer stops after loading: `the second dimension of weights must be a multiple "
        "of 128`",
        f"{FLASHINFER}/blob/main/csrc/trtllm_fused_moe_kernel_launcher.cu",
        signs=(Sign("second dimension of weights must be a multiple of"),),
    ),
    Limit(
        "flashinfer-cutlass-hang",
        (Format.BF16,),
        (Backend.FLASHINFER_CUTLASS,),
        128,
        "start-up is reported to hang after torch.compile, with no error",
        f"{VLLM}/pull/51492",
        "warning",
        when=BLACKWELL,
    ),
    Limit(
        "aiter-alignment",
        (Format.BF16,),
        (Backend.AITER,),
        128,
        NO_GEMM,
        f"{AITER}/issues/5444",
        signs=(Sign("does not support this GEMM problem", after=IN_MOE + "|ck_moe"),),
        spared=CK_SIZES,
    ),
    Limit(
        "aiter-alignment",
        (Format.FP8_STATIC, Format.FP8_DYNAMIC, Format.FP8_CHANNEL),
        (Backend.AITER,),
        128,
        f"if it picks its CK kernels, {NO_GEMM}",
        f"{AITER}/issues/5413",
        "warning",
        spared=CK_SIZES,
    ),
    Limit(
        "aiter-alignment",
        (Format.FP8_STATIC, Format.FP8_DYNAMIC, Format.FP8_CHANNEL),
        (Backend.AITER,),
        128,
        NO_GEMM,
        f"{AITER}/issues/3202",
        when=Condition("192 on an MI355X", lambda d: (d.shard, d.gpu.chip) == (192, Chip.GFX950)),
    ),
    Limit(
        "aiter-scale-layout",
        (Format.MXFP4, Format.MXFP4_A4, Format.MXFP4_A8),
        (Backend.AITER_MXFP4_BF16, Backend.AITER_MXFP4_MXFP4),
        256,
        "an AITER older than the one that vLLM pins can misread the scales at this size",
        f"{VLLM}/pull/55104",
        "note",
    ),
)
