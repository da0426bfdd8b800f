"""Findings that have no fix in the plugin and are more than a size's multiple.

A function's name is its finding's id, and its docstring goes into the reference.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from moepad.preflight.findings.faults import Severity
from moepad.preflight.findings.limits import CT_MXFP4, VLLM
from moepad.preflight.inputs.families import GPT_OSS
from moepad.preflight.inputs.quant import FP8_BLOCK, Quant
from moepad.preflight.names import All2All, Backend, Format, Method, Oracle, Routing, Storage
from moepad.preflight.rules.around import cuts_shared_expert
from moepad.preflight.rules.backend import refines_blocks
from moepad.preflight.rules.integers import falls_back
from moepad.preflight.rules.priorities import FORCE_A16, TRTLLM_MXFP4
from moepad.preflight.rules.sizes import StockLayer
from moepad.shared.formats import ModelLoader
from moepad.shared.kernels import W4A4_ON_AITER
from moepad.shared.signs import AT_BUILD, Sign

WASTEFUL_SHARE, WASTEFUL_GIB = 0.1, 1.0
SOURCE = f"{VLLM}/blob/main/vllm"


class Hazard(NamedTuple):
    id: str
    severity: Severity
    detail: str
    symptom: str
    upstream: str


Rule = Callable[[StockLayer], Hazard | None]
SIGNS: dict[str, tuple[str, tuple[Sign, ...]]] = {}
"""By finding: what to do about it, and how it shows in a log."""


def shows_as(cure: str, *signs: Sign) -> Callable[[Rule], Rule]:
    def record(rule: Rule) -> Rule:
        SIGNS[rule.__name__.replace("_", "-")] = (cure, signs)
        return rule

    return record


def trtllm_hidden_padding(layer: StockLayer) -> Hazard | None:
    """Warning on 0.27, else a note: TRTLLM pads NVFP4's hidden size."""
    d, hidden = layer.d, layer.hidden
    if (d.quant.storage, layer.backend.name) != (
        Storage.NVFP4,
        Backend.FLASHINFER_TRTLLM,
    ) or not hidden.pad:
        return None
    return Hazard(
        "trtllm-hidden-padding",
        "warning" if d.release == 27 else "note",
        f"the hidden size {hidden.live} is padded to {hidden.allocated}",
        "on vLLM 0.27, Nemotron-3-Nano is reported to write fluent, wrong text with this",
        f"{VLLM}/issues/52308",
    )


def deepep_combine_width(layer: StockLayer) -> Hazard | None:
    """Warning: TRTLLM MXFP4 with a padded hidden size, on DeepEP across nodes."""
    trtllm = layer.backend.name in TRTLLM_MXFP4
    if (
        not trtllm
        or layer.d.all2all not in (All2All.DEEPEP_HT, All2All.DEEPEP_V2)
        or not layer.hidden.pad
    ):
        return None
    return Hazard(
        "deepep-combine-width",
        "warning",
        f"the experts hand DeepEP {layer.hidden.live} columns, not {layer.hidden.allocated}",
        "across nodes, DeepEP's combine is reported to fail an assertion at such a width",
        "https://github.com/deepseek-ai/DeepEP/issues/506",
    )


@shows_as(
    "use a TP size of at most 12, or vLLM 0.35",
    Sign("object has no attribute 'w13_weight_packed'", after="kimi_k3"),
)
def kimi_rank_floor(layer: StockLayer) -> Hazard | None:
    """Error through 0.34 on ROCm: Kimi-K3 above TP12."""
    d = replace(layer.d, aligned=None)  # the model's own code fails, whatever the layer's size
    if d.built_intermediate == d.model.intermediate or not d.gpu.rocm or d.release > 34:
        return None
    return Hazard(
        "kimi-rank-floor",
        "error",
        f"Kimi-K3 widens {d.model.intermediate} to {d.model.rank_floor} for each TP rank",
        "on ROCm vLLM then stops with `object has no attribute 'w13_weight_packed'`",
        f"{SOURCE}/models/kimi_k3/amd/linear.py",
    )


@shows_as(
    "use a smaller --tensor-parallel-size; expert parallelism does not help",
    *AT_BUILD["shared-expert-split"],
)
def shared_expert_split(layer: StockLayer) -> Hazard | None:
    """Error: TP cuts the shared expert's FP8 blocks, with or without expert parallelism.

    A warning with AITER, which may fuse it into the routed ones.
    """
    d, model = layer.d, layer.d.model
    own, rest = divmod(model.shared_size, d.layout.tp)
    if not cuts_shared_expert(d) or d.layout.tp == 1 or rest or own % model.shared_block == 0:
        return None
    return Hazard(
        "shared-expert-split",
        "warning" if d.aiter_moe else "error",
        f"the shared expert's {model.shared_size} columns over {d.layout.tp} TP ranks are no "
        f"whole number of blocks of {model.shared_block}, with or without expert parallelism",
        "vLLM refuses to start"
        + (", unless it fuses the shared expert into the routed ones" if d.aiter_moe else ""),
        f"{SOURCE}/model_executor/layers/quantization/utils/fp8_utils.py",
    )


def shard_overflow(layer: StockLayer) -> Hazard | None:
    """Error through 0.25: gpt-oss's whole groups do not fit unpadded emulation."""
    if sum(layer.live) == layer.d.model.intermediate:
        return None
    return Hazard(
        "shard-overflow",
        "error",
        f"gpt-oss's loader cuts whole groups of 32, and {layer.backend.name} allocates only "
        f"{layer.created.intermediate} columns",
        "vLLM stops while loading: the shapes do not match",
        f"{SOURCE}/model_executor/models/gpt_oss.py",
    )


def loader_ignores_padding(layer: StockLayer) -> Hazard | None:
    """Error on NVIDIA: a model that cuts by the allocated size, as Inkling does, is padded."""
    d, unpadded = layer.d, layer.created == (layer.d.model.hidden, layer.d.unpadded_shard)
    if d.model.family.loader is not ModelLoader.AS_ALLOCATED or d.gpu.rocm or unpadded:
        return None
    return Hazard(
        "loader-ignores-padding",
        "error",
        f"{layer.backend.name} pads {d.model.hidden} by {d.unpadded_shard} to "
        f"{layer.created.hidden} by {layer.created.intermediate}, which the checkpoint cannot fill",
        "vLLM stops while loading: the shapes do not match",
        f"{SOURCE}/models/inkling/nvidia/moe.py",
    )


def no_weight_layout(layer: StockLayer) -> Hazard | None:
    """Error: vLLM picks a backend that it cannot convert this checkpoint for."""
    d, name = layer.d, layer.backend.name
    quark = d.quant.method is Method.QUARK and (d.release <= 33 or d.model.family is GPT_OSS)
    ct_mxfp4 = d.quant.storage is Storage.MXFP4 and d.mxfp4_oracle is Oracle.FIXED
    if quark and name is Backend.CUTLASS_MXFP4_MXFP4:
        source = f"{SOURCE}/model_executor/layers/quantization/quark/quark_moe.py"
    elif name is Backend.MARLIN and (d.gpu.rocm or (ct_mxfp4 and not d.model.gated)):
        source = CT_MXFP4
    elif name is Backend.HUMMING and (d.quant, d.release) == (
        Quant(Format.FP8_STATIC, Method.FP8),
        32,
    ):
        source = f"{SOURCE}/model_executor/layers/quantization/fp8.py"
    elif (
        name is Backend.HUMMING
        and d.release <= 33
        and d.quant == Quant(Format.MXFP4_A4, Method.AT_LOAD)
    ):
        source = f"{SOURCE}/model_executor/layers/fused_moe/oracle/mxfp4.py"
    else:
        return None
    return Hazard(
        "no-weight-layout",
        "error",
        f"vLLM picks {name}, but cannot convert {d.quant.method} {d.quant.storage.upper()} for it "
        f"on {d.gpu.name}",
        "vLLM stops once the weights have loaded",
        source,
    )


@shows_as(
    "drop --enable-expert-parallel",
    Sign("is out of bounds for dimension 0", after="moe_wna16_weight_loader"),
)
def zero_points_under_ep(layer: StockLayer) -> Hazard | None:
    """Error: AWQ on vLLM's Triton fallback, with expert parallelism. The plugin refuses it at
    once."""
    d = layer.d
    if not (d.quant.zeros and falls_back(d) and d.layout.ep > 1):
        return None
    return Hazard(
        "zero-points-under-ep",
        "error",
        "the fallback's loader takes an expert's number among all for its place on the rank",
        "vLLM stops while loading, with an `IndexError`",
        f"{SOURCE}/model_executor/layers/quantization/moe_wna16.py",
    )


def no_token_batching(layer: StockLayer) -> Hazard | None:
    """Error: the kernel takes tokens grouped by expert and the all2all backend does not group them,
    or the reverse. `--moe-backend batched_triton` on its own is one such case.
    """
    d, name = layer.d, layer.backend.name
    sent_batched, takes_batched = d.all2all in (All2All.DEEPEP_LL, All2All.NIXL), "BATCHED" in name
    if name is Backend.HUMMING:  # It has both kinds, but until 0.33 Quark takes the first.
        quark = d.quant.method is Method.QUARK and d.quant.storage is Storage.MXFP4
        takes_batched = sent_batched or (
            quark and d.release <= 32 and d.mxfp4_oracle is Oracle.GPT_OSS
        )
    if takes_batched == sent_batched or name is Backend.DEEPGEMM_MEGA_MOE:
        return None
    return Hazard(
        "no-token-batching",
        "error",
        f"{name} takes tokens {'grouped by expert' if takes_batched else 'as they come'} here, and "
        "exactly the all2all backends deepep_low_latency and nixl_ep group them",
        "vLLM stops once the weights have loaded",
        f"{SOURCE}/model_executor/layers/fused_moe/all2all_utils.py",
    )


def kernel_drops_bias(layer: StockLayer) -> Hazard | None:
    """Error: vLLM picks a kernel that does not get the experts' biases. From 0.36, only AITER's
    W4A4."""
    d = layer.d
    drops = d.quant.encoding.kind in layer.built.kernel.drops_bias
    if not (d.model.family.bias and (drops or layer.backend.name == W4A4_ON_AITER)):
        return None
    return Hazard(
        "kernel-drops-bias",
        "error",
        f"{layer.backend.name} is not given the biases of {d.quant.format} experts",
        "the output is wrong, with no error",
        f"{SOURCE}/model_executor/layers/fused_moe/modular_kernel.py",
    )


def b12x_unsupported(layer: StockLayer) -> Hazard | None:
    """Error: vLLM picks B12x for Llama-4 with quantised activations, or FlashInfer's B12x under
    expert parallelism in 0.24."""
    d, name = layer.d, layer.backend.name
    weighs_inputs = d.model.routing is Routing.LLAMA4
    fed_fp4 = name is Backend.B12X and d.quant.format is Format.NVFP4
    detail = f"{name} cannot put the router's weights on the experts' input, as this model does"
    if name is Backend.FLASHINFER_B12X and d.layout.ep > 1:
        detail, symptom = f"{name} has no expert parallelism", "the first batch stops"
    elif name is Backend.FLASHINFER_B12X and weighs_inputs:
        symptom = "by the source, they are applied twice, with no error"
    elif (fed_fp4 or name is Backend.B12X_MXFP4_MXFP8) and weighs_inputs:
        if d.serve.switch(FORCE_A16):
            return None
        symptom = f"vLLM stops once the weights have loaded, unless {FORCE_A16}=1"
    else:
        return None
    source = "experts/flashinfer_b12x_moe" if name is Backend.FLASHINFER_B12X else "b12x"
    upstream = f"{SOURCE}/model_executor/layers/fused_moe/{source}.py"
    return Hazard("b12x-unsupported", "error", detail, symptom, upstream)


def fp8_blocks_at_load(layer: StockLayer) -> Hazard | None:
    """Error in 0.24: `--quantization fp8_per_block` on sizes that are no whole blocks."""
    if layer.d.quant != Quant(Format.FP8_BLOCK, Method.AT_LOAD):
        return None
    if not any(size % FP8_BLOCK for size in layer.created):
        return None
    return Hazard(
        "fp8-blocks-at-load",
        "error",
        f"a layer of {layer.created.hidden} by {layer.created.intermediate} on a rank is no whole "
        f"number of blocks of {FP8_BLOCK}",
        "vLLM 0.24 cannot serve such blocks; 0.25 pads the layer",
        f"{VLLM}/pull/44763",
    )


def fp8_blocks_refined(layer: StockLayer) -> Hazard | None:
    """Note from 0.29: finer FP8 blocks leave only Triton."""
    if not refines_blocks(layer.d):
        return None
    return Hazard(
        "fp8-blocks-refined",
        "note",
        f"shards of {layer.d.shard} cut FP8 blocks, so vLLM repeats the scales over smaller ones",
        "the output is right, but only Triton's kernel can run the layer",
        f"{SOURCE}/model_executor/layers/fused_moe/oracle/fp8.py",
    )


def padding_waste(layer: StockLayer) -> Hazard | None:
    """Note: padding is at least a tenth of the experts' memory, and 1 GiB."""
    lost, whole = sum(layer.padding_gib) / len(layer.live), layer.gib(*layer.allocated)
    if lost < max(WASTEFUL_GIB, WASTEFUL_SHARE * whole):
        return None
    return Hazard(
        "padding-waste",
        "note",
        f"{lost / whole:.0%} of the experts' memory is padding, {lost:.1f} GiB a GPU on average",
        "less room for the KV cache, or the model does not fit",
        f"{VLLM}/issues/{56359 if layer.d.gpu.rocm else 51124}",
    )


HAZARDS = (
    trtllm_hidden_padding,
    deepep_combine_width,
    kimi_rank_floor,
    shared_expert_split,
    shard_overflow,
    loader_ignores_padding,
    no_weight_layout,
    zero_points_under_ep,
    no_token_batching,
    kernel_drops_bias,
    b12x_unsupported,
    fp8_blocks_at_load,
    fp8_blocks_refined,
    padding_waste,
)
