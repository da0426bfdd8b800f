"""What each of vLLM's MoE backends accepts. Lists are in the notation of `releases.listed`."""

from collections.abc import Callable
from typing import NamedTuple

from moepad.preflight.deployment import Deployment

NVIDIA, AMD = "sm90 sm100", "gfx942 gfx950"
GATED = "silu gelu gelu_tanh swigluoai"
EVERY = f"{GATED} relu2 swigluoai_uninterleave situ@27"
EVERY_FROM_28 = f"{GATED} relu2 swigluoai_uninterleave@28 situ@28"
PER_TENSOR = "fp8-static fp8-dynamic"
FP8 = f"fp8-block fp8-channel {PER_TENSOR}"
NVLINK = "one_sided two_sided"
# From 0.34 DeepEP v2 hands over rows that hold no token, which only some kernels skip.
V2 = "deepep_v2@34"


class Kernel(NamedTuple):
    chips: str
    activations: str
    formats: str = ""
    """Empty: whichever the backend is offered, as for `routings` and `all2all`."""
    routings: str = ""
    all2all: str = ""
    not_all2all: str = V2
    lora: bool = False
    batched: bool = False
    kind: str = "modular"
    """`monolithic` routes the tokens itself; `aiter` is AITER's `fused_moe`, which takes pads."""
    needs: Callable[[Deployment], bool] = lambda _: True

    def objection(self, d: Deployment, format: str) -> str | None:
        """What this kernel does not support in `d`, if anything."""
        model = d.model
        if not d.has(d.gpu.chip, self.chips):
            return d.gpu.name
        if not d.has(model.activation, self.activations):
            return f"the {model.activation} activation"
        if self.formats and not d.has(format, self.formats):
            refined = format == "fp8-refined"
            return f"FP8 shards of {d.shard}, no multiple of 128" if refined else format
        if self.routings and not d.has(d.routing, self.routings):
            return "this model's routing"
        refused = d.has(d.all2all, self.not_all2all) or self.batched != d.batched
        if refused or (self.all2all and not d.has(d.all2all, self.all2all)):
            return "this layout and all2all backend"
        if d.serve.lora and not self.lora:
            return "LoRA"
        return None if self.needs(d) else "this layout, model or set of VLLM_ variables"


def _no_eplb(d: Deployment) -> bool:
    return not d.serve.eplb


def _one_replica(d: Deployment) -> bool:
    return d.all2all == "none" and d.layout.dp == 1 and not d.serve.eplb


def _few_experts(d: Deployment) -> bool:
    return d.release < 28 or d.model.experts + d.serve.redundant_experts <= 992


def _aiter_w4a16_fits(d: Deployment) -> bool:
    if d.release >= 35:
        return d.aiter and d.all2all in ("none", "ag_rs") and not d.serve.eplb
    return d.aiter and _one_replica(d) and not (d.release in (31, 32) and d.layout.ep > 1)


def _aiter_w4a8_fits(d: Deployment) -> bool:
    return d.aiter and _one_replica(d) and not (d.release >= 31 and d.layout.ep > 1)


def _trtllm_fp8_clamps(d: Deployment) -> bool:
    block = d.quant.format == "fp8-block"
    return not d.model.clamped or d.release <= 28 or (d.release >= 30 and block)


TRITON = Kernel(
    f"{NVIDIA} {AMD}",
    EVERY,
    f"bf16 {FP8} fp8-refined@29",
    not_all2all="one_sided@24-34 two_sided@24-34",
    lora=True,
    needs=_few_experts,
)
BATCHED_TRITON = Kernel(
    f"{NVIDIA} {AMD}",
    f"{GATED} relu2 swigluoai_uninterleave@30 situ@30",
    f"bf16 {FP8}",
    not_all2all="",
    batched=True,
)
MARLIN = Kernel(
    NVIDIA,
    EVERY,
    f"mxfp4 nvfp4 nvfp4-a16 {FP8}",
    not_all2all=f"two_sided one_sided@24-26 {V2}",
    lora=True,
)
HUMMING = Kernel(
    NVIDIA,
    EVERY_FROM_28,
    "mxfp4 nvfp4 nvfp4-a16 fp8-block fp8-channel fp8-static fp8-dynamic@35",
    not_all2all="",
)
AITER = Kernel(
    AMD,
    "silu gelu swigluoai swigluoai_uninterleave@25 situ@28",
    f"bf16 mxfp4 {FP8}",
    not_all2all=f"{NVLINK} {V2}",
    kind="aiter",
    needs=lambda d: d.aiter_moe,
)
AITER_TRITON = Kernel(
    "gfx950@27 gfx942@30",
    "silu swigluoai",
    routings="softmax deepseek-v4 grouped@32",
    kind="monolithic",
    needs=_aiter_w4a16_fits,
)
FI_CUTLASS = Kernel(NVIDIA, "silu gelu_tanh relu2 swigluoai swigluoai_uninterleave@28")
CUTLASS_FP4 = Kernel(
    "sm100",
    EVERY_FROM_28,
    "mxfp4 nvfp4",
    not_all2all=f"{NVLINK} deepep_ht {V2}",
    needs=lambda d: d.release >= 32 or d.layout.ep == 1,
)
CUTLASS_FP8 = Kernel(
    NVIDIA,
    f"{GATED} swigluoai_uninterleave@28 situ@28",
    f"fp8-channel {PER_TENSOR}",
    not_all2all=f"{NVLINK} deepep_ht {V2}",
)
TRTLLM_MXFP4 = Kernel("sm100", "silu swigluoai situ@27", not_all2all="")
TRTLLM_MXFP4S = (
    TRTLLM_MXFP4._replace(routings="softmax grouped@27", kind="monolithic", needs=_one_replica),
    TRTLLM_MXFP4,
)
TRTLLM_FP8 = Kernel("sm100", "silu relu2 swigluoai_uninterleave@25", not_all2all="")
TRTLLM_FP8_MONOLITHIC = TRTLLM_FP8._replace(
    all2all="none ag_rs",
    kind="monolithic",
    needs=lambda d: (
        _no_eplb(d) and _trtllm_fp8_clamps(d) and not (d.release >= 26 and d.sequence_parallel)
    ),
)
TRTLLM_BF16 = Kernel("sm100", "silu relu2", not_all2all="", needs=_no_eplb)
TRTLLM_BF16_LORA = Kernel(
    "sm100@26",
    "silu relu2@26-27 situ@27-27",
    routings="softmax grouped llama4",
    all2all="none ag_rs",
    lora=True,
    needs=lambda d: _no_eplb(d) and d.shard % 128 == 0,
)
TRTLLM_MXFP4_LORA = Kernel("sm100@33", "silu swigluoai", lora=True, needs=_one_replica)
OAI_TRITON = Kernel(f"{NVIDIA} {AMD}", "swigluoai")

# For each scheme and backend, its kernels in the order that vLLM tries them.
KERNELS: dict[str, dict[str, tuple[Kernel, ...]]] = {
    "mxfp4": {
        "FLASHINFER_TRTLLM_MXFP4_BF16": TRTLLM_MXFP4S,
        "FLASHINFER_TRTLLM_MXFP4_MXFP8": TRTLLM_MXFP4S,
        "FLASHINFER_CUTLASS_MXFP4_BF16": (FI_CUTLASS._replace(chips="sm90"),),
        "FLASHINFER_CUTLASS_MXFP4_MXFP8": (FI_CUTLASS._replace(chips="sm100"),),
        "CUTLASS_MXFP4_MXFP4": (CUTLASS_FP4,),
        "DEEPGEMM_MXFP4": (
            Kernel("sm100", "silu situ@27", not_all2all=NVLINK, needs=lambda d: d.deep_gemm),
        ),
        "TRITON": (
            OAI_TRITON._replace(routings="softmax", kind="monolithic", needs=_one_replica),
            OAI_TRITON,
        ),
        "TRITON_UNFUSED": (
            OAI_TRITON._replace(
                activations="silu gelu swigluoai swigluoai_uninterleave", lora=True
            ),
        ),
        "MARLIN": (MARLIN,),
        "BATCHED_MARLIN": (MARLIN._replace(batched=True, lora=False),),
        "HUMMING": (HUMMING,),
        "AITER_MXFP4_BF16": (
            AITER._replace(chips="gfx950"),
            AITER_TRITON._replace(chips="gfx950@27-29"),
        ),
        "AITER_TRITON_MXFP4_BF16": (AITER_TRITON,),
        "AITER_MXFP4_FP8": (
            Kernel("gfx950", "swigluoai", "", "softmax", kind="monolithic", needs=_aiter_w4a8_fits),
        ),
        "AITER_MXFP4_MXFP4": (AITER._replace(chips="gfx950"),),
        "EMULATION": (TRITON._replace(formats=""),),
    },
    "nvfp4": {
        "FLASHINFER_TRTLLM": (
            Kernel(
                "sm100",
                "silu relu2 gelu gelu_tanh swigluoai_uninterleave@25 situ@27",
                "nvfp4",
                not_all2all="",
            ),
        ),
        "FLASHINFER_CUTEDSL": (
            Kernel(
                "sm100", "silu relu2@27 swigluoai@28 swigluoai_uninterleave@28 situ@30", "nvfp4"
            ),
        ),
        "FLASHINFER_CUTEDSL_BATCHED": (Kernel("sm100", "silu", "nvfp4", batched=True),),
        "FLASHINFER_CUTLASS": (FI_CUTLASS._replace(chips="sm100", formats="nvfp4"),),
        "VLLM_CUTLASS": (CUTLASS_FP4,),
        "MARLIN": (MARLIN,),
        "HUMMING": (HUMMING,),
        "EMULATION": (
            TRITON._replace(formats="nvfp4", lora=False),
            TRITON._replace(formats="nvfp4@24-24"),
        ),
    },
    "fp8": {
        "AITER": (AITER,),
        "FLASHINFER_TRTLLM": (
            TRTLLM_FP8_MONOLITHIC._replace(
                formats="fp8-static", routings="softmax grouped sigmoid-bias llama4"
            ),
            TRTLLM_FP8._replace(
                formats="fp8-block",
                all2all="none ag_rs deepep_v2 one_sided@25 two_sided@25",
                needs=lambda d: (d.release >= 35 or _no_eplb(d)) and _trtllm_fp8_clamps(d),
            ),
        ),
        "FLASHINFER_CUTLASS": (
            FI_CUTLASS._replace(formats="fp8-static"),
            FI_CUTLASS._replace(chips="sm90", formats="fp8-block"),
        ),
        "DEEPGEMM": (
            Kernel(
                NVIDIA,
                "silu swigluoai_uninterleave",
                "fp8-block",
                not_all2all=TRITON.not_all2all,
                needs=lambda d: d.deep_gemm,
            ),
        ),
        "BATCHED_DEEPGEMM": (
            Kernel(NVIDIA, "silu", "fp8-block", batched=True, needs=lambda d: d.deep_gemm),
        ),
        "VLLM_CUTLASS": (CUTLASS_FP8,),
        "BATCHED_VLLM_CUTLASS": (CUTLASS_FP8._replace(batched=True),),
        "TRITON": (TRITON,),
        "BATCHED_TRITON": (BATCHED_TRITON,),
        "MARLIN": (MARLIN,),
        "HUMMING": (HUMMING,),
    },
    "bf16": {
        "AITER": (AITER,),
        "FLASHINFER_TRTLLM": (
            TRTLLM_BF16._replace(
                routings="softmax grouped llama4 sigmoid-bias@32",
                all2all="none ag_rs",
                kind="monolithic",
            ),
            TRTLLM_BF16._replace(chips="sm100@26", not_all2all="none ag_rs deepep_ht"),
        ),
        "FLASHINFER_CUTEDSL": (
            Kernel(
                "sm90",
                "silu swigluoai swigluoai_uninterleave situ gelu_tanh relu2",
                all2all="none ag_rs",
                needs=lambda d: (
                    not d.model.family.bias and (d.layout.ep == 1 or d.serve.linear_placement)
                ),
            ),
        ),
        "FLASHINFER_CUTLASS": (FI_CUTLASS,),
        "TRITON": (TRITON,),
        "BATCHED_TRITON": (BATCHED_TRITON,),
    },
}
