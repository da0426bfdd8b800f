"""What the planner makes of expert parallelism whose ranks do not divide the experts."""

from collections.abc import Iterator

from moepad.preflight.findings.finding import Finding, of_a_fix
from moepad.preflight.inputs.families import GPT_OSS
from moepad.preflight.names import All2All, CallStyle
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.sizes import StockLayer
from moepad.preflight.text import plain
from moepad.shared.expert_shares import FUSED_SHARED_EXPERTS, PAD_EXPERTS, Spread, plan_shares
from moepad.shared.features import obstacle
from moepad.shared.formats import ModelLoader

WHEN = {
    PAD_EXPERTS: "Error: the EP ranks do not divide the experts, or hold them round robin, and the "
    "kernel, the all2all backend, gpt-oss's loader or LoRA takes them to hold equal runs."
}


def _is_round_robin(d: Deployment) -> bool:
    """Whether vLLM really places the experts round robin. If not, it falls back to consecutive
    ones."""
    allowed = d.model.expert_groups > 1 and not d.serve.eplb
    renumbers = d.all2all in (All2All.NONE, All2All.DEEPEP_LL, All2All.NIXL)
    return allowed and renumbers and not d.serve.linear_placement


def share_findings(layer: StockLayer) -> Iterator[Finding]:
    d, serve = layer.d, layer.d.serve
    if d.model.family.loader is ModelLoader.AS_ALLOCATED:  # Inkling adds spare experts itself
        return
    all2all = "" if d.all2all is All2All.NONE else serve.all2all_backend
    spread = Spread(
        d.model.experts + serve.redundant_experts,
        d.layout.ep,
        layer.built.kernel,
        layer.backend.kind is CallStyle.MONOLITHIC,
        # Both of the backends that `auto` may mean take any shares.
        "allgather_reducescatter" if all2all in ("auto", "pplx") else all2all,
        _is_round_robin(d),
        serve.lora,
        d.model.family is GPT_OSS,
    )
    if not (shares := plan_shares(spread)):
        return
    feature = shares.obstacle
    if not feature and (shares.spares or shares.tells_kernel):
        feature = obstacle(PAD_EXPERTS, serve.other_flags)
    if shares.spares and d.model.shared_size and d.aiter and serve.switch(FUSED_SHARED_EXPERTS):
        feature = feature or f"{FUSED_SHARED_EXPERTS}=1"
    refused = f"it refuses the layout with {plain(feature, 80)}" if feature else ""
    yield of_a_fix(PAD_EXPERTS, "error", shares.reason, serve.env, refused)
