"""Sizes that a backend cannot take and vLLM does not pad."""

from typing import NamedTuple

from moepad.preflight.findings.faults import Severity
from moepad.preflight.names import Backend, Chip, Format, Method, Names
from moepad.preflight.rules.backend import refines_blocks
from moepad.preflight.rules.condition import ALWAYS, UNGATED, Condition
from moepad.preflight.rules.sizes import StockLayer, to_plan
from moepad.shared.plan import missed_tile
from moepad.shared.signs import AT_BUILD, IN_MOE, Sign, fits_marlins_tiles

VLLM = "https://github.com/vllm-project/vllm"
AITER = "https://github.com/ROCm/aiter"
FLASHINFER = "https://github.com/flashinfer-ai/flashinfer"


CT_MXFP4 = (
    f"{VLLM}/blob/main/vllm/model_executor/layers/quantization/compressed_tensors/"
    "compressed_tensors_moe/compressed_tensors_moe_w4a4_mxfp4.py"
)
_LAYERS = f"{VLLM}/blob/main/vllm/model_executor/layers"
_B12X = f"{FLASHINFER}/blob/main/flashinfer/fused_moe/cute_dsl/blackwell_sm12x/moe_dispatch.py"
_NO_GEMM = "AITER stops with `device_gemm ... does not support this GEMM problem`"


def _detail(axis: str, size: int, multiple: int) -> str:
    return f"the {axis} size on a rank, {size}, is no multiple of {multiple}"


class TileLimit(NamedTuple):
    """What an operator sees when a tile of `shared/kernels.py` is missed. `align-shards` pads."""

    id: str
    symptom: str
    upstream: str
    signs: tuple[Sign, ...] = ()
    in_python: bool = False
    """Python code raises, so the release sweep sees it. Other limits live in a kernel."""
    severity: Severity = "error"

    def breach(self, layer: StockLayer) -> str | None:
        tile = missed_tile(to_plan(layer.d), layer.built)
        if not tile or (tile.finding, tile.certain) != (self.id, self.severity == "error"):
            return None
        if FP8_BLOCK_SPLIT.breach(layer):  # vLLM stops before there is a kernel
            return None
        hidden, width = layer.allocated
        if hidden % tile.hidden and not width % tile.intermediate:
            return _detail("hidden", hidden, tile.hidden)
        width = width if width % tile.intermediate else layer.created.intermediate
        return _detail("intermediate", width, tile.intermediate)


class Limit(NamedTuple):
    """One that has no say in a plan."""

    id: str
    formats: Names[Format]
    backends: Names[Backend]
    """Empty: every backend."""
    multiple: int
    symptom: str
    upstream: str
    severity: Severity = "error"
    when: Condition = ALWAYS
    in_python: bool = False
    signs: tuple[Sign, ...] = ()

    def breach(self, layer: StockLayer) -> str | None:
        d, size = layer.d, layer.allocated.intermediate
        if self.backends and not d.has(layer.backend.name, self.backends):
            return None
        applies = d.has(d.quant.format, self.formats) and self.when.holds(d)
        return (
            _detail("intermediate", size, self.multiple)
            if applies and size % self.multiple
            else None
        )


TILE_LIMITS = (
    TileLimit(
        "nvfp4-gated-alignment",
        "vLLM stops once the weights have loaded: it cannot pad gated NVFP4 for this backend",
        f"{VLLM}/issues/57125",
        (Sign("Intermediate size padding for w1 and w3"),),
        in_python=True,
    ),
    TileLimit(
        "nvfp4-at-load",
        "vLLM stops as it quantises: `last dim must be a multiple of 16`",
        f"{_LAYERS}/quantization/online/nvfp4.py",
        (Sign("last dim must be a multiple of 16", after="_quantize_moe_weight_to_nvfp4"),),
    ),
    TileLimit(
        "cutlass-mxfp4-alignment",
        "compressed-tensors MXFP4 experts are not padded, and CUTLASS's scale layout fails after "
        "loading",
        CT_MXFP4,
        in_python=True,
    ),
    TileLimit(
        "marlin-alignment",
        "Marlin stops while repacking, or on the first batch: `Invalid thread config`",
        f"{VLLM}/issues/38022",
        (
            Sign(
                "Invalid thread config", after=IN_MOE + "|MKN = .*top_k", unless=fits_marlins_tiles
            ),
            Sign("is not divisible by tile_", after=IN_MOE),
            Sign("is invalid for input of size", after="_moe_layer_for_marlin"),
        ),
    ),
    TileLimit(
        "humming-alignment",
        "Humming stops after loading, as with `weight_scale shape mismatched`",
        f"{_LAYERS}/quantization/utils/humming/moe.py",
        (
            Sign("weight_scale shape mismatched", after=IN_MOE),
            Sign("assert self.pad_shape[", after="fused_humming_moe"),
        ),
    ),
    TileLimit(
        "fp8-block-alignment",
        "the first batch stops with `the last dimension of x ... must be divisible`",
        f"{_LAYERS}/quantization/utils/fp8_utils.py",
        (Sign("must be divisible by `group_size`", after=IN_MOE),),
    ),
    TileLimit(
        "mxfp8-alignment",
        "vLLM stops once the weights have loaded: TRT-LLM's scales come in tiles of 128",
        f"{_LAYERS}/quantization/utils/flashinfer_utils.py",
    ),
    TileLimit(
        "cutlass-fp8-alignment",
        "the first large batch stops with `CUDA error: misaligned address`",
        f"{_LAYERS}/fused_moe/experts/cutlass_moe.py",
        (Sign("misaligned address", after="cutlass_moe|Cutlass"),),
    ),
    TileLimit(
        "flashinfer-cutlass-alignment",
        "the first batch stops with `inter_size ... must be divisible by 8 for weights`",
        f"{FLASHINFER}/blob/main/csrc/fused_moe/cutlass_backend/"
        "flashinfer_cutlass_fused_moe_binding.cu",
        (Sign("must be divisible by", r"(inter|hidden)_size \d+ must be divisible by \d+ for w"),),
    ),
    TileLimit(
        "triton-mxfp4-alignment",
        "Triton stops on the first batch with `CompileTimeAssertionFailure`",
        f"{_LAYERS}/fused_moe/oracle/mxfp4.py",
        (Sign("CompileTimeAssertionFailure", after="triton_kernels_moe"),),
    ),
    TileLimit(
        "trtllm-bf16-alignment",
        "FlashInfer stops after loading: `the second dimension of weights must be a multiple "
        "of 128`",
        f"{FLASHINFER}/blob/main/csrc/trtllm_fused_moe_kernel_launcher.cu",
        (Sign("second dimension of weights must be a multiple of"),),
    ),
    TileLimit(
        "b12x-alignment",
        "by its source, FlashInfer's B12x kernel stops on the first batch, or computes wrongly",
        _B12X,
        (Sign("b12x hidden_size"), Sign("intermediate_size does not match the unpadded weights")),
    ),
    TileLimit(
        "b12x-alignment",
        "B12x tiles by 128: it may keep a second, padded copy of the experts, or find no kernel",
        _B12X,
        severity="warning",
    ),
    TileLimit(
        "aiter-alignment",
        _NO_GEMM,
        f"{AITER}/issues/5444",
        (Sign("does not support this GEMM problem", after=IN_MOE + "|ck_moe"),),
    ),
    TileLimit(
        "aiter-alignment",
        f"if it picks its CK kernels, {_NO_GEMM}",
        f"{AITER}/issues/5413",
        severity="warning",
    ),
)
FP8_BLOCK_SPLIT = Limit(
    "fp8-block-split",
    (Format.FP8_BLOCK,),
    (),
    128,
    "vLLM refuses to start: `... is not divisible by weight quantization block_n = 128`",
    f"{VLLM}/issues/54178",
    when=Condition(
        "vLLM cannot refine the blocks",
        lambda d: not refines_blocks(d) and d.quant.method is not Method.AT_LOAD,
    ),
    in_python=True,
    signs=AT_BUILD["fp8-block-split"],
)
OTHER_LIMITS = (
    FP8_BLOCK_SPLIT,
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
        "b12x-alignment",
        (Format.NVFP4, Format.NVFP4_A16),
        (Backend.FLASHINFER_B12X.through(26),),
        128,
        "the first batch stops with `... for the SM120 MoE kernel's gate/up tile split`",
        _B12X,
        when=Condition("gated, in whole tiles of 64", lambda d: d.model.gated and not d.shard % 64),
        signs=(Sign("for the SM120 MoE kernel's gate/up tile split"),),
    ),
    Limit(
        "cutedsl-alignment",
        (Format.NVFP4,),
        (Backend.FLASHINFER_CUTEDSL.between(27, 31),),
        128,
        "ungated experts reach CuteDSL without the padding that vLLM gives them from 0.32",
        f"{_LAYERS}/quantization/utils/flashinfer_fp4_moe.py",
        "warning",
        when=UNGATED,
    ),
    Limit(
        "mxfp8-alignment",
        (Format.MXFP8,),
        (Backend.DEEPGEMM, Backend.AITER_MXFP8),
        128,
        "vLLM does not pad MXFP8 for this kernel, whose scales come in tiles of 128",
        f"{_LAYERS}/fused_moe/oracle/mxfp8.py",
        "warning",
    ),
    Limit(
        "flashinfer-cutlass-hang",
        (Format.BF16,),
        (Backend.FLASHINFER_CUTLASS,),
        128,
        "start-up is reported to hang after torch.compile, with no error",
        f"{VLLM}/pull/51492",
        "warning",
        when=Condition("Blackwell", lambda d: d.gpu.chip is Chip.SM100),
    ),
    Limit(
        "aiter-scale-layout",
        (Format.MXFP4, Format.MXFP4_A4, Format.MXFP4_A8),
        (Backend.AITER_MXFP4_BF16, Backend.AITER_MXFP4_MXFP4, Backend.AITER_MXFP4_MXFP8),
        256,
        "an AITER older than the one that vLLM pins can misread the scales at this size",
        f"{VLLM}/pull/55104",
        "note",
    ),
)
LIMITS: tuple[TileLimit | Limit, ...] = (*TILE_LIMITS, *OTHER_LIMITS)
