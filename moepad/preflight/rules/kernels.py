"""What each of vLLM's MoE backends accepts."""

from collections.abc import Callable
from typing import NamedTuple

from moepad.preflight.inputs.families import GPT_OSS
from moepad.preflight.names import (
    Activation,
    All2All,
    Backend,
    CallStyle,
    Chip,
    Format,
    Method,
    Names,
    Routing,
    Storage,
)
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.priorities import FORCE_A16
from moepad.shared.padding import MXFP4_GROUP

BLACKWELL = (Chip.SM100, Chip.SM120)
FROM_HOPPER = (Chip.SM90, *BLACKWELL)
NVIDIA = (Chip.SM80, Chip.SM89, *FROM_HOPPER)
AMD = (Chip.GFX942, Chip.GFX950)
WITH_FP8 = (Chip.SM89, *FROM_HOPPER, *AMD)
GATED = (Activation.SILU, Activation.GELU, Activation.GELU_TANH, Activation.SWIGLUOAI)
EVERY = (
    *GATED,
    Activation.RELU2,
    Activation.SWIGLUSTEP,
    Activation.SWIGLUOAI_UNINTERLEAVE,
    Activation.SITU.since(27),
)
EVERY_FROM_28 = (
    *GATED,
    Activation.SWIGLUSTEP,
    Activation.RELU2,
    Activation.SWIGLUOAI_UNINTERLEAVE.since(28),
    Activation.SITU.since(28),
)
PER_TENSOR = (Format.FP8_STATIC, Format.FP8_DYNAMIC)
FP8 = (Format.FP8_BLOCK, Format.FP8_CHANNEL, *PER_TENSOR)
NVLINK = (All2All.ONE_SIDED, All2All.TWO_SIDED)
# From 0.34 DeepEP v2 hands over rows that hold no token, which only some kernels skip.
V2 = (All2All.DEEPEP_V2.since(34),)


class KernelRule(NamedTuple):
    chips: Names[Chip]
    activations: Names[Activation]
    formats: Names[Format] = ()
    """Empty: whichever the backend is offered, as for `routings` and `all2all`."""
    routings: Names[Routing] = ()
    all2all: Names[All2All] = ()
    not_all2all: Names[All2All] = V2
    lora: bool = False
    batched: bool = False
    kind: CallStyle = CallStyle.MODULAR
    needs: Callable[[Deployment], bool] = lambda _: True
    lacks: Callable[[Deployment], str | None] = lambda _: None
    """Like `needs`, for a kernel that says in words what it does not support."""

    def objection(self, d: Deployment, format: Format) -> str | None:
        """What this kernel does not support in `d`, if anything."""
        model = d.model
        if not d.has(d.gpu.chip, self.chips):
            return d.gpu.name
        if not d.has(model.activation, self.activations):
            return f"the {model.activation} activation"
        if self.formats and not d.has(format, self.formats):
            refined = format is Format.FP8_REFINED
            return f"FP8 shards of {d.shard}, no multiple of 128" if refined else format
        if self.routings and not d.has(d.routing, self.routings):
            return "this model's routing"
        refused = d.has(d.all2all, self.not_all2all) or self.batched != d.batched
        if refused or (self.all2all and not d.has(d.all2all, self.all2all)):
            return "this layout and all2all backend"
        if d.serve.lora and not self.lora:
            return "LoRA"
        return self.lacks(d) if self.needs(d) else "this layout, model or set of VLLM_ variables"


def _no_eplb(d: Deployment) -> bool:
    return not d.serve.eplb


def _one_replica(d: Deployment) -> bool:
    return d.all2all is All2All.NONE and d.layout.dp == 1 and not d.serve.eplb


def _few_experts(d: Deployment) -> bool:
    return d.release < 28 or d.model.experts + d.serve.redundant_experts <= 992


def _aiter_w4a16_fits(d: Deployment) -> bool:
    if d.release >= 35:
        return d.aiter and d.all2all in (All2All.NONE, All2All.AG_RS) and not d.serve.eplb
    return d.aiter and _one_replica(d) and not (d.release in (31, 32) and d.layout.ep > 1)


def _aiter_fixes_mxfp8(d: Deployment) -> bool:
    """Whether vLLM names the activations' format, where AITER would choose it by the batch."""
    own_way = d.model.activation in (Activation.SITU, Activation.RELU2) or d.model.family is GPT_OSS
    return d.release >= 36 and not own_way


def _aiter_w4a8_fits(d: Deployment) -> bool:
    return d.aiter and _one_replica(d) and not (d.release >= 31 and d.layout.ep > 1)


def _trtllm_fp8_clamps(d: Deployment) -> bool:
    if d.quant.format is Format.MXFP8:
        return True
    block = d.quant.format is Format.FP8_BLOCK
    return not d.clamped or d.release <= 28 or (d.release >= 30 and block)


def _b12x_lacks(d: Deployment) -> str | None:
    if d.model.family.bias:
        return "biases"
    if d.layout.ep > 1:
        return "expert parallelism"
    if d.quant.storage is Storage.MXFP4 and d.shard % MXFP4_GROUP:
        return f"shards of {d.shard}, no multiple of {MXFP4_GROUP}"
    fed_fp4 = d.quant.format is Format.NVFP4 and not d.serve.switch(FORCE_A16)
    if fed_fp4 and d.model.activation is Activation.SWIGLUOAI_UNINTERLEAVE:
        return f"the {d.model.activation} activation without {FORCE_A16}=1"
    return None


TRITON = KernelRule(
    (*NVIDIA, *AMD),
    EVERY,
    (Format.BF16, *FP8, Format.FP8_REFINED.since(29)),
    not_all2all=(All2All.ONE_SIDED.through(34), All2All.TWO_SIDED.through(34)),
    lora=True,
    needs=_few_experts,
)
BATCHED_TRITON = KernelRule(
    (*NVIDIA, *AMD),
    (
        *GATED,
        Activation.RELU2,
        Activation.SWIGLUSTEP.since(30),
        Activation.SWIGLUOAI_UNINTERLEAVE.since(30),
        Activation.SITU.since(30),
    ),
    (Format.BF16, *FP8),
    not_all2all=(),
    batched=True,
)
MARLIN = KernelRule(
    NVIDIA,
    EVERY,
    (Format.MXFP4, Format.NVFP4, Format.NVFP4_A16, *FP8),
    not_all2all=(All2All.TWO_SIDED, All2All.ONE_SIDED.through(26), *V2),
    lora=True,
)
HUMMING = KernelRule(
    NVIDIA,
    EVERY_FROM_28,
    (
        Format.MXFP4,
        Format.NVFP4,
        Format.NVFP4_A16,
        Format.FP8_BLOCK,
        Format.FP8_CHANNEL,
        Format.FP8_STATIC,
        Format.FP8_DYNAMIC.since(35),
    ),
    not_all2all=(),
)
AITER = KernelRule(
    AMD,
    (
        Activation.SILU,
        Activation.GELU,
        Activation.SWIGLUOAI,
        Activation.SWIGLUOAI_UNINTERLEAVE.since(25),
        Activation.SITU.since(28),
    ),
    (Format.BF16, Format.MXFP4, *FP8),
    not_all2all=(*NVLINK, *V2),
    kind=CallStyle.AITER,
    needs=lambda d: d.aiter_moe,
)
AITER_MXFP4 = AITER._replace(
    chips=(Chip.GFX950,), activations=(*AITER.activations, Activation.RELU2.since(36))
)
AITER_TRITON = KernelRule(
    (Chip.GFX950.since(27), Chip.GFX942.since(30)),
    (Activation.SILU, Activation.SWIGLUOAI, Activation.SWIGLUOAI_UNINTERLEAVE.since(36)),
    routings=(
        Routing.SOFTMAX,
        Routing.DEEPSEEK_V4,
        Routing.GROUPED.since(32),
        Routing.SIGMOID_BIAS.since(36),
    ),
    kind=CallStyle.MONOLITHIC,
    needs=_aiter_w4a16_fits,
)
FI_CUTLASS = KernelRule(
    FROM_HOPPER,
    (
        Activation.SILU,
        Activation.GELU_TANH,
        Activation.RELU2,
        Activation.SWIGLUOAI,
        Activation.SWIGLUOAI_UNINTERLEAVE.since(28),
    ),
)
CUTLASS_FP4 = KernelRule(
    BLACKWELL,
    EVERY_FROM_28,
    (Format.MXFP4, Format.NVFP4),
    not_all2all=(*NVLINK, All2All.DEEPEP_HT, *V2),
    needs=lambda d: d.release >= 32 or d.layout.ep == 1,
)
CUTLASS_FP8 = KernelRule(
    (Chip.SM90, Chip.SM100),
    (
        *GATED,
        Activation.SWIGLUSTEP.since(28),
        Activation.SWIGLUOAI_UNINTERLEAVE.since(28),
        Activation.SITU.since(28),
    ),
    (Format.FP8_CHANNEL, *PER_TENSOR),
    not_all2all=(*NVLINK, All2All.DEEPEP_HT, *V2),
)
TRTLLM_MXFP4 = KernelRule(
    (Chip.SM100,),
    (Activation.SILU, Activation.SWIGLUOAI, Activation.SITU.since(27), Activation.RELU2.since(36)),
    not_all2all=(),
)
TRTLLM_MXFP4S = (
    TRTLLM_MXFP4._replace(
        routings=(Routing.SOFTMAX, Routing.GROUPED.since(27)),
        kind=CallStyle.MONOLITHIC,
        needs=_one_replica,
    ),
    TRTLLM_MXFP4,
)
TRTLLM_FP8 = KernelRule(
    (Chip.SM100,),
    (Activation.SILU, Activation.RELU2, Activation.SWIGLUOAI_UNINTERLEAVE.since(25)),
    not_all2all=(),
)
TRTLLM_FP8_MONOLITHIC = TRTLLM_FP8._replace(
    all2all=(All2All.NONE, All2All.AG_RS),
    kind=CallStyle.MONOLITHIC,
    needs=lambda d: (
        _no_eplb(d) and _trtllm_fp8_clamps(d) and not (d.release >= 26 and d.sequence_parallel)
    ),
)
TRTLLM_BF16 = KernelRule(
    (Chip.SM100,),
    (Activation.SILU, Activation.RELU2, Activation.SWIGLUSTEP.since(34)),
    not_all2all=(),
    needs=_no_eplb,
)
TRTLLM_BF16_LORA = KernelRule(
    (Chip.SM100.since(26),),
    (Activation.SILU, Activation.RELU2.between(26, 27), Activation.SITU.between(27, 27)),
    routings=(Routing.SOFTMAX, Routing.GROUPED, Routing.LLAMA4),
    all2all=(All2All.NONE, All2All.AG_RS),
    lora=True,
    needs=lambda d: _no_eplb(d) and d.shard % 128 == 0,
)
TRTLLM_MXFP4_LORA = KernelRule(
    (Chip.SM100.since(33),), (Activation.SILU, Activation.SWIGLUOAI), lora=True, needs=_one_replica
)
TRTLLM_BLOCKS = TRTLLM_FP8._replace(
    formats=(Format.FP8_BLOCK, Format.MXFP8),
    all2all=(
        All2All.NONE,
        All2All.AG_RS,
        All2All.DEEPEP_V2,
        All2All.ONE_SIDED.since(25),
        All2All.TWO_SIDED.since(25),
    ),
    needs=lambda d: (d.release >= 35 or _no_eplb(d)) and _trtllm_fp8_clamps(d),
)
DEEP_GEMM = KernelRule(
    FROM_HOPPER,
    (
        Activation.SILU,
        Activation.SWIGLUSTEP,
        Activation.SWIGLUOAI_UNINTERLEAVE,
        Activation.RELU2.since(36),
    ),
    (Format.FP8_BLOCK, Format.MXFP8),
    not_all2all=TRITON.not_all2all,
    needs=lambda d: d.deep_gemm,
)
OAI_TRITON = KernelRule(
    (Chip.SM90, Chip.SM100, Chip.SM120.since(32), *AMD), (Activation.SWIGLUOAI,)
)
B12X = KernelRule(
    (Chip.SM120,),
    (Activation.SILU, Activation.SITU, Activation.SWIGLUOAI_UNINTERLEAVE, Activation.RELU2),
    lacks=_b12x_lacks,
)
FLASHINFER_B12X = KernelRule(
    (Chip.SM120,),
    (Activation.SILU, Activation.RELU2.since(25), Activation.GELU_TANH.since(28)),
    lacks=lambda d: "expert parallelism" if d.layout.ep > 1 and d.release >= 25 else None,
)

# For each storage and backend, its kernels in the order that vLLM tries them.
KERNELS: dict[Storage, dict[Backend, tuple[KernelRule, ...]]] = {
    Storage.MXFP4: {
        Backend.FLASHINFER_TRTLLM_MXFP4_BF16: TRTLLM_MXFP4S,
        Backend.FLASHINFER_TRTLLM_MXFP4_MXFP8: TRTLLM_MXFP4S,
        Backend.FLASHINFER_CUTLASS_MXFP4_BF16: (FI_CUTLASS._replace(chips=(Chip.SM90,)),),
        Backend.FLASHINFER_CUTLASS_MXFP4_MXFP8: (FI_CUTLASS._replace(chips=BLACKWELL),),
        Backend.CUTLASS_MXFP4_MXFP4: (CUTLASS_FP4,),
        Backend.DEEPGEMM_MXFP4: (
            KernelRule(
                BLACKWELL,
                (Activation.SILU, Activation.SWIGLUSTEP, Activation.SITU.since(27)),
                not_all2all=NVLINK,
                needs=lambda d: d.deep_gemm,
            ),
        ),
        Backend.TRITON: (
            OAI_TRITON._replace(
                routings=(Routing.SOFTMAX,), kind=CallStyle.MONOLITHIC, needs=_one_replica
            ),
            OAI_TRITON,
        ),
        Backend.TRITON_UNFUSED: (
            OAI_TRITON._replace(
                activations=(
                    Activation.SILU,
                    Activation.GELU,
                    Activation.SWIGLUSTEP,
                    Activation.SWIGLUOAI,
                    Activation.SWIGLUOAI_UNINTERLEAVE,
                ),
                lora=True,
            ),
        ),
        Backend.MARLIN: (MARLIN,),
        Backend.BATCHED_MARLIN: (MARLIN._replace(batched=True, lora=False),),
        Backend.HUMMING: (HUMMING,),
        Backend.AITER_MXFP4_MXFP8: (
            AITER_MXFP4._replace(needs=lambda d: d.aiter_moe and _aiter_fixes_mxfp8(d)),
        ),
        Backend.AITER_MXFP4_BF16: (
            AITER_MXFP4._replace(needs=lambda d: d.aiter_moe and not _aiter_fixes_mxfp8(d)),
            AITER_TRITON._replace(chips=(Chip.GFX950.between(27, 29),)),
        ),
        Backend.AITER_TRITON_MXFP4_BF16: (AITER_TRITON,),
        Backend.AITER_MXFP4_FP8: (
            KernelRule(
                (Chip.GFX950,),
                (Activation.SWIGLUOAI,),
                (),
                (Routing.SOFTMAX,),
                kind=CallStyle.MONOLITHIC,
                needs=_aiter_w4a8_fits,
            ),
        ),
        Backend.AITER_MXFP4_MXFP4: (AITER_MXFP4,),
        Backend.B12X_MXFP4_MXFP8: (
            B12X._replace(
                activations=(Activation.SILU, Activation.SITU), needs=lambda d: d.hidden % 256 == 0
            ),
        ),
        Backend.B12X_MXFP4_BF16: (B12X,),
        Backend.EMULATION: (
            TRITON._replace(formats=(), needs=lambda d: d.has_quark and _few_experts(d)),
        ),
    },
    Storage.NVFP4: {
        Backend.FLASHINFER_TRTLLM: (
            KernelRule(
                (Chip.SM100,),
                (
                    Activation.SILU,
                    Activation.RELU2,
                    Activation.GELU,
                    Activation.GELU_TANH,
                    Activation.SWIGLUSTEP.since(34),
                    Activation.SWIGLUOAI_UNINTERLEAVE.since(25),
                    Activation.SITU.since(27),
                ),
                (Format.NVFP4,),
                not_all2all=(),
                needs=lambda d: (
                    (d.quant.method, d.model.activation) != (Method.AT_LOAD, Activation.SWIGLUSTEP)
                ),
            ),
        ),
        Backend.FLASHINFER_CUTEDSL: (
            KernelRule(
                (Chip.SM100,),
                (
                    Activation.SILU,
                    Activation.RELU2.since(27),
                    Activation.SWIGLUOAI.since(28),
                    Activation.SWIGLUOAI_UNINTERLEAVE.since(28),
                    Activation.SITU.since(30),
                ),
                (Format.NVFP4,),
            ),
        ),
        Backend.FLASHINFER_CUTEDSL_BATCHED: (
            KernelRule((Chip.SM100,), (Activation.SILU,), (Format.NVFP4,), batched=True),
        ),
        Backend.FLASHINFER_CUTLASS: (
            FI_CUTLASS._replace(chips=BLACKWELL, formats=(Format.NVFP4,)),
        ),
        Backend.B12X: (B12X,),
        Backend.FLASHINFER_B12X: (FLASHINFER_B12X,),
        Backend.VLLM_CUTLASS: (CUTLASS_FP4,),
        Backend.MARLIN: (MARLIN,),
        Backend.HUMMING: (HUMMING,),
        Backend.EMULATION: (
            TRITON._replace(formats=(Format.NVFP4,), lora=False),
            TRITON._replace(formats=(Format.NVFP4.through(24),)),
        ),
    },
    Storage.FP8: {
        Backend.AITER: (AITER,),
        Backend.FLASHINFER_TRTLLM: (
            TRTLLM_FP8_MONOLITHIC._replace(
                formats=(Format.FP8_STATIC,),
                routings=(
                    Routing.SOFTMAX,
                    Routing.GROUPED,
                    Routing.SIGMOID_BIAS,
                    Routing.SIGMOID,
                    Routing.LLAMA4,
                ),
            ),
            TRTLLM_BLOCKS,
        ),
        Backend.FLASHINFER_CUTLASS: (
            FI_CUTLASS._replace(formats=(Format.FP8_STATIC,)),
            FI_CUTLASS._replace(chips=(Chip.SM90,), formats=(Format.FP8_BLOCK,)),
        ),
        Backend.DEEPGEMM: (DEEP_GEMM,),
        Backend.BATCHED_DEEPGEMM: (
            KernelRule(
                FROM_HOPPER,
                (Activation.SILU,),
                (Format.FP8_BLOCK,),
                batched=True,
                needs=lambda d: d.deep_gemm,
            ),
        ),
        Backend.VLLM_CUTLASS: (CUTLASS_FP8,),
        Backend.BATCHED_VLLM_CUTLASS: (CUTLASS_FP8._replace(batched=True),),
        Backend.TRITON: (TRITON._replace(chips=WITH_FP8),),
        Backend.BATCHED_TRITON: (BATCHED_TRITON._replace(chips=WITH_FP8),),
        Backend.MARLIN: (MARLIN,),
        Backend.HUMMING: (HUMMING,),
    },
    Storage.MXFP8: {
        Backend.FLASHINFER_TRTLLM: (TRTLLM_BLOCKS,),
        Backend.DEEPGEMM: (DEEP_GEMM._replace(chips=(Chip.SM100,)),),
        Backend.AITER_MXFP8: (
            KernelRule(
                (Chip.GFX950,),
                (Activation.SWIGLUOAI_UNINTERLEAVE, Activation.SILU.since(33)),
                lora=True,
                needs=lambda d: d.release <= 30 or d.aiter_moe,
            ),
        ),
        Backend.TRITON_MXFP8: (TRITON._replace(chips=(Chip.GFX950,), formats=()),),
        Backend.EMULATION: (TRITON._replace(formats=()),),
        Backend.MARLIN: (MARLIN._replace(formats=()),),
        Backend.HUMMING: (HUMMING._replace(formats=()),),
    },
    Storage.MXFP6: {Backend.HUMMING: (HUMMING._replace(formats=()),)},
    Storage.W8A8: {
        Backend.TRITON: (
            TRITON._replace(chips=(*NVIDIA, *(chip.since(27) for chip in AMD)), formats=()),
        )
    },
    Storage.BF16: {
        Backend.AITER: (AITER,),
        Backend.FLASHINFER_TRTLLM: (
            TRTLLM_BF16._replace(
                routings=(
                    Routing.SOFTMAX,
                    Routing.GROUPED,
                    Routing.LLAMA4,
                    Routing.SIGMOID_BIAS.since(32),
                    Routing.SIGMOID,
                ),
                all2all=(All2All.NONE, All2All.AG_RS),
                kind=CallStyle.MONOLITHIC,
            ),
            TRTLLM_BF16._replace(
                chips=(Chip.SM100.since(26),),
                not_all2all=(All2All.NONE, All2All.AG_RS, All2All.DEEPEP_HT),
            ),
        ),
        Backend.FLASHINFER_CUTEDSL: (
            KernelRule(
                (Chip.SM90,),
                (
                    Activation.SILU,
                    Activation.SWIGLUOAI,
                    Activation.SWIGLUOAI_UNINTERLEAVE,
                    Activation.SITU,
                    Activation.GELU_TANH,
                    Activation.RELU2,
                ),
                all2all=(All2All.NONE, All2All.AG_RS),
                needs=lambda d: (
                    not d.model.family.bias and (d.layout.ep == 1 or d.serve.linear_placement)
                ),
            ),
        ),
        Backend.FLASHINFER_CUTLASS: (FI_CUTLASS,),
        Backend.TRITON: (TRITON,),
        Backend.BATCHED_TRITON: (BATCHED_TRITON,),
    },
}
