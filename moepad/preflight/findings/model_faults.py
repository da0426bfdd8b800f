"""Faults in a model's own code, or in its collectives, whatever kernel its experts get.

A function's name is its finding's id, and its docstring goes into the reference.
"""

from collections.abc import Iterator

from moepad.preflight.findings.faults import ON_RELOAD, PredictedFault
from moepad.preflight.findings.finding import Finding, of_a_fix
from moepad.preflight.findings.limits import VLLM
from moepad.preflight.inputs.families import GPT_OSS
from moepad.preflight.names import Method, Routing, Storage
from moepad.preflight.releases import Span
from moepad.preflight.rules.around import head_plans
from moepad.preflight.rules.deployment import Deployment
from moepad.shared import pipeline_stages
from moepad.shared.architectures import (
    ALWAYS_FUSED_HIDDEN,
    SOFTPLUS_ROUTER_COUNTS,
    aiter_all_reduce_is_off,
)
from moepad.shared.padding import lost_channels
from moepad.shared.signs import Sign

ROUTER_EXPERT_COUNT = "router-expert-count"
# By the start of the architecture's name: those whose decoder layer tells a part by its rows.
_GUESS_FROM_ROWS = (
    (("DeepseekV32", "GlmMoeDsa"), Span(25, 28)),
    (
        (
            *("DeepseekFor", "DeepseekV2", "DeepseekV3For", "DeepseekVL", "DeepseekOCR"),
            *("KimiK25", "KimiVL", "MistralLarge3", "UnlimitedOCR"),
        ),
        Span(25, 35),
    ),
    (("Qwen3Next", "Qwen3_5Moe", "InternS2Preview"), Span(26, 27)),
)
_QK_NORM_MULTIPLE = 256
_DEEPSEEK_V32 = ("DeepseekV32", "GlmMoeDsa", "Dots3Note")


def sequence_parallel_row(d: Deployment) -> PredictedFault | None:
    """Error without torch.compile, under TP, DP and EP together: DeepSeek-V2 and V3 and their kin
    from 0.25, and Qwen3-Next and Qwen3.5 in 0.26 and 0.27."""
    name = d.model.around.architecture
    guesses = any(name.startswith(names) and d.release in span for names, span in _GUESS_FROM_ROWS)
    flag = d.serve.why_not_compiled
    if not (guesses and flag and d.sequence_parallel and d.layout.pp == 1):
        return None
    return PredictedFault(
        "error",
        f"under sequence parallelism and {flag}, every TP rank but the first takes a padding row "
        "for the token of a one-token step",
    )


def latent_moe_tail(d: Deployment) -> PredictedFault | None:
    """Error from 0.28 on NVIDIA: Kimi-K3 without EP, where TP does not divide its hidden size or
    DP cuts its experts."""
    model, layout, hidden = d.model, d.layout, d.model.around.hidden
    latent = model.family.name.startswith("Kimi") and hidden not in (0, model.hidden)
    if not latent or not model.shared_size or d.gpu.rocm or d.release < 28 or layout.shards == 1:
        return None
    if lost := lost_channels(hidden, layout.tp, layout.shards):
        return PredictedFault(
            "error", f"{lost} of the {hidden} hidden channels get no routed output"
        )
    return None


def _fuses_minimax_norm(d: Deployment) -> bool:
    around = d.model.around
    if not (around.architecture.startswith("MiniMaxM2") and around.heads and d.release >= 26):
        return False
    (heads, _), *_ = around.heads
    groups = next((each.slots for each in head_plans(d)), max(heads.groups // d.layout.tp, 1))
    return groups * heads.group_rows % _QK_NORM_MULTIPLE == 0


def aiter_all_reduce(d: Deployment) -> PredictedFault | None:
    """Error with AITER at a TP size other than 2, 4, 6 or 8, or across nodes, if vLLM fuses a norm
    with its all-reduce."""
    serve, ranks = d.serve, d.layout.tp
    off = serve.switch("VLLM_ROCM_USE_AITER_CUSTOM_AR") is False
    if not d.aiter or off or serve.is_on("disable-custom-all-reduce"):
        return None
    if not aiter_all_reduce_is_off(ranks, d.layout.gpus // serve.nodes):
        return None
    detail = f"AITER's all-reduce disables itself on these {ranks} TP ranks"
    if _fuses_minimax_norm(d):
        return PredictedFault(
            "error", f"{detail}, and the attention's norm gets uninitialised memory"
        )
    if d.model.around.hidden in ALWAYS_FUSED_HIDDEN and not serve.why_not_compiled:
        return PredictedFault("error", f"{detail}, and vLLM still fuses the norms with it")
    return None


def gpt_oss_reload(d: Deployment) -> PredictedFault | None:
    """Error: gpt-oss quantised at load. A warning through 0.32, or if its experts are not MXFP4 as
    published: a reload leaves some weights as they were."""
    if d.model.family is not GPT_OSS:
        return None
    if d.quant.method is Method.AT_LOAD:
        return PredictedFault(
            "error", "the experts are quantised before their weights have been written"
        )
    published = (d.quant.storage, d.quant.method) == (Storage.MXFP4, Method.NATIVE)
    if published and d.release > 32:
        return None
    return ON_RELOAD


def lora_slice(d: Deployment) -> PredictedFault | None:
    """A warning with `--enable-lora` under TP: Qwen3-Next's adapters for `in_proj_qkvz` and
    `in_proj_ba` are cut at other rows than the weights. At any size, Gemma-4's for `k_proj` miss V
    through 0.33, and MLA's for `kv_b_proj` miss at least the prefill."""
    around = d.model.around
    if d.layout.tp > 1 and around.architecture.startswith("Qwen3Next"):
        covers = "in_proj_qkvz or in_proj_ba"
    elif d.release <= 33 and around.architecture.startswith("Gemma4"):
        covers = "k_proj in a layer that has no v_proj"
    elif around.latent[1]:
        covers = "kv_b_proj, which MLA would leave out: the plugin refuses such an adapter"
    else:
        return None
    detail = f"only if an adapter covers {covers}"
    return PredictedFault("warning", detail) if d.serve.lora else None


def lora_reload(d: Deployment) -> PredictedFault | None:
    """A warning with `--enable-lora`: a reload leaves the experts as they were."""
    return ON_RELOAD if d.serve.lora else None


def pipeline_partial_sums(d: Deployment) -> PredictedFault | None:
    """Error under TP and PP together, through 0.33: DeepSeek-V3.2 and GLM-5 from 0.29, or from 0.31
    on AMD."""
    has_fault = d.release in Span(31 if d.gpu.rocm else 29, 33)
    if not (has_fault and d.model.around.architecture.startswith(_DEEPSEEK_V32)):
        return None
    detail = "a pipeline stage gets slices of the TP ranks' partial sums in place of their sum"
    return PredictedFault("error", detail) if d.layout.tp > 1 and d.layout.pp > 1 else None


def pipeline_shared_topk(d: Deployment) -> Finding | None:
    """Error through 0.33: a pipeline stage starts on a layer that takes an earlier one's top-k
    tokens, as three in four of GLM-5.2's do."""
    around, partition = d.model.around, d.serve.env.get(pipeline_stages.PARTITION, "")
    if d.release > 33 or not around.architecture.startswith((*_DEEPSEEK_V32, "HYV4")):
        return None
    firsts = pipeline_stages.first_layers(around.layers, d.layout.pp, partition)
    if not (wrong := around.sharing_topk.intersection(firsts)):
        return None
    cure = pipeline_stages.cure(around.sharing_topk, around.layers, firsts)
    return Finding(
        pipeline_stages.FINDING,
        "error",
        f"{pipeline_stages.fault(min(wrong))}. {cure}",
        "wrong text with no error",
        f"{VLLM}/blob/main/vllm/models/deepseek_v32/nvidia/model.py",
    )


def router_expert_count(d: Deployment) -> Finding | None:
    """Error: DeepSeek-V4's router has no kernel for this number of experts."""
    if d.model.routing is not Routing.DEEPSEEK_V4 or d.model.experts in SOFTPLUS_ROUTER_COUNTS:
        return None
    counts = ", ".join(map(str, SOFTPLUS_ROUTER_COUNTS))
    return Finding(
        ROUTER_EXPERT_COUNT,
        "error",
        f"the router's kernel takes {counts} experts, not {d.model.experts}",
        "vLLM stops on the first batch, in any layout: `Unsupported expert number`",
        f"{VLLM}/pull/50982",
    )


SIGNS = {
    ROUTER_EXPERT_COUNT: (
        "use a checkpoint with a number of experts that the router takes; no layout helps",
        (Sign("Unsupported expert number"),),
    )
}
WITH_A_FIX = (
    sequence_parallel_row,
    latent_moe_tail,
    aiter_all_reduce,
    gpt_oss_reload,
    lora_slice,
    lora_reload,
    pipeline_partial_sums,
)
WITHOUT_A_FIX = (router_expert_count, pipeline_shared_topk)


def model_findings(d: Deployment) -> Iterator[Finding]:
    for rule in WITH_A_FIX:
        if fault := rule(d):
            yield of_a_fix(
                rule.__name__.replace("_", "-"), fault.severity, fault.detail, d.serve.env
            )
    yield from filter(None, (rule(d) for rule in WITHOUT_A_FIX))
