"""The multiples that each backend rounds a layer's sizes up to. The first row that fits holds."""

from typing import NamedTuple

from moepad.preflight.inputs.families import DEEPSEEK_V4, DEEPSEEK_V41
from moepad.preflight.inputs.gpus import SM80_ITSELF
from moepad.preflight.inputs.quant import Quant
from moepad.preflight.names import Activation, Backend, Chip, Format, Method, Names, Oracle, Storage
from moepad.preflight.rules.condition import ALWAYS, GATED, UNGATED, Condition
from moepad.preflight.rules.priorities import TRTLLM_MXFP4


class Rounding(NamedTuple):
    backends: Names[Backend]
    """Empty: every backend."""
    hidden: int
    intermediate: int
    when: Condition = ALWAYS


FIXED_ORACLE = Condition(
    "compressed-tensors, unless it takes DeepSeek's way", lambda d: d.mxfp4_oracle is Oracle.FIXED
)
QUARK = Condition("Quark", lambda d: d.quant.method is Method.QUARK)
V4_ON_A100_OR_H100 = Condition(
    "DeepSeek-V4 or V4.1, on Hopper or an A100",
    lambda d: (
        d.model.family in (DEEPSEEK_V4, DEEPSEEK_V41)
        and d.quant.method is Method.FP8
        and (d.gpu.chip is Chip.SM90 or d.gpu.name in SM80_ITSELF)
    ),
)
SITU = Condition("SITU", lambda d: d.model.activation is Activation.SITU)
# Only DeepSeek's method and its heirs tell the rounding of the activation.
SILU_OR_SITU = Condition(
    "SiLU or SITU, not Quark",
    lambda d: (
        (d.mxfp4_oracle is Oracle.DEEPSEEK or d.quant.method is Method.COMPRESSED_TENSORS)
        and d.model.activation in (Activation.SILU, Activation.SITU)
    ),
)
SILU_ON_MI300 = Condition(
    f"MI300X; {SILU_OR_SITU.words}", lambda d: d.gpu.chip is Chip.GFX942 and SILU_OR_SITU.holds(d)
)
BLOCKS_AT_LOAD = Condition(
    "blocks made at load, from 0.25",
    lambda d: d.quant == Quant(Format.FP8_BLOCK, Method.AT_LOAD) and d.release >= 25,
)
ROCM = Condition("ROCm", lambda d: d.gpu.rocm)
NARROW = Condition("a shard of at most 192", lambda d: d.shard <= 192)
ALIGNED_HIDDEN = Condition("hidden is a multiple of 128", lambda d: d.hidden % 128 == 0)
ON_ROCM = (
    Backend.AITER_MXFP4_MXFP8,
    Backend.AITER_MXFP4_BF16,
    Backend.AITER_TRITON_MXFP4_BF16,
    Backend.AITER_MXFP4_FP8,
    Backend.AITER_MXFP4_MXFP4,
    Backend.TRITON,
    Backend.TRITON_UNFUSED,
    Backend.EMULATION,
)
# When the weights are created.
AT_CREATION = {
    Storage.FP8: (Rounding((), 128, 128, BLOCKS_AT_LOAD),),
    Storage.MXFP4: (
        Rounding((Backend.MARLIN, Backend.CUTLASS_MXFP4_MXFP4), 1, 1, FIXED_ORACLE),
        Rounding((Backend.EMULATION.since(26),), 32, 32),
        Rounding((Backend.EMULATION,), 1, 1, QUARK),
        Rounding((Backend.MARLIN.since(35),), 256, 64, V4_ON_A100_OR_H100),
        Rounding((Backend.MARLIN, Backend.BATCHED_MARLIN), 256, 128),
        Rounding(tuple(name.through(26) for name in TRTLLM_MXFP4), 256, 256),
        Rounding(TRTLLM_MXFP4, 256, 128),
        Rounding(
            (Backend.FLASHINFER_CUTLASS_MXFP4_BF16, Backend.FLASHINFER_CUTLASS_MXFP4_MXFP8),
            128,
            128,
        ),
        Rounding((Backend.DEEPGEMM_MXFP4, Backend.CUTLASS_MXFP4_MXFP4), 128, 128),
        Rounding((Backend.AITER_MXFP4_BF16.between(27, 27),), 1, 1, SITU),
        Rounding(
            (Backend.AITER_MXFP4_BF16.since(28), Backend.AITER_MXFP4_MXFP8), 128, 128, SILU_OR_SITU
        ),
        Rounding((Backend.TRITON_UNFUSED.since(31),), 128, 128, SILU_ON_MI300),
        Rounding((Backend.AITER_MXFP4_MXFP4.since(32),), 256, 128),
        Rounding(ON_ROCM, 256, 256, ROCM),
        Rounding(
            (Backend.TRITON, Backend.TRITON_UNFUSED, Backend.HUMMING, Backend.EMULATION), 1, 64
        ),
    ),
    Storage.BF16: (
        Rounding((Backend.FLASHINFER_TRTLLM.since(31),), 1, 128),
        Rounding((Backend.AITER.since(32),), 1, 64, NARROW),
        Rounding((Backend.AITER.since(32),), 1, 128),
        Rounding((Backend.FLASHINFER_CUTEDSL,), 1, 32),
    ),
}
# In the copies that a backend makes once the weights have loaded.
_MARLIN_GATED = Rounding((Backend.MARLIN.since(25),), 1, 64, GATED)
AFTER_LOADING = {
    Storage.INTEGERS: (_MARLIN_GATED,),
    Storage.MXFP8: (_MARLIN_GATED, Rounding((Backend.FLASHINFER_TRTLLM.since(33),), 256, 128)),
    Storage.NVFP4: (
        Rounding(
            (Backend.FLASHINFER_TRTLLM, Backend.FLASHINFER_CUTEDSL.since(32)), 256, 128, UNGATED
        ),
        Rounding((Backend.FLASHINFER_TRTLLM.through(25),), 256, 16),
        Rounding((Backend.FLASHINFER_TRTLLM, Backend.FLASHINFER_CUTEDSL.since(32)), 256, 64),
        Rounding((Backend.FLASHINFER_CUTLASS, Backend.VLLM_CUTLASS, Backend.B12X), 1, 128, UNGATED),
        Rounding((Backend.B12X,), 1, 64),
        Rounding((Backend.MARLIN,), 1, 64, ALIGNED_HIDDEN),
        Rounding((Backend.MARLIN,), 1, 128),
    ),
    Storage.FP8: (
        Rounding((Backend.FLASHINFER_TRTLLM, Backend.FLASHINFER_CUTLASS), 1, 128, UNGATED),
        Rounding((Backend.FLASHINFER_TRTLLM, Backend.FLASHINFER_CUTLASS), 1, 16),
        _MARLIN_GATED,
    ),
    Storage.BF16: (
        Rounding((Backend.FLASHINFER_TRTLLM,), 1, 128, UNGATED),
        Rounding((Backend.FLASHINFER_TRTLLM.since(29),), 1, 128),
    ),
}
