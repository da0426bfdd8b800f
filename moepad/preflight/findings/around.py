"""Findings in the layers around the routed experts."""

from collections.abc import Iterator

from moepad.preflight.findings.finding import Finding, record_of, why_inactive
from moepad.preflight.rules.around import Misfit
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.text import plain
from moepad.shared import plan
from moepad.shared.features import obstacle

WHEN = {
    plan.PAD_DENSE: "Error: TP does not divide a dense MLP or a shared expert, or cuts its groups; "
    "or the model cuts one under sequence parallelism.",
    plan.PAD_VOCAB: "Error: TP does not divide the vocabulary, once vLLM has padded it to 64.",
    plan.PAD_HEADS: "Error: TP does not fit the attention heads, or cuts their weights' groups.",
    plan.PAD_MAMBA_HEADS: "Error: TP does not divide the Mamba or Gated DeltaNet heads or groups.",
    plan.REPLICATE_VISION: "Error: TP does not divide the vision tower's heads or MLP.",
}


def around_findings(d: Deployment, predicted: list[Misfit]) -> Iterator[Finding]:
    serve = d.serve
    method = "mtp" if serve.draft.endswith("mtp") else serve.draft
    model_draft = method if serve.draft_is_a_model else ""
    flags = {**serve.other_flags, "enable-lora": serve.lora, "speculative-config": model_draft}
    flags |= {
        "draft-load-format": serve.draft_load_format,
        "quantization": serve.quantization,
        "fully-sharded-loras": serve.is_on("fully-sharded-loras"),
    }
    cache_has_heads = any(heads.mixer.is_cached for heads, _ in d.model.around.heads)
    for each in predicted:
        feature = obstacle(each.fix_id, flags, cache_has_heads)
        why_not = why_inactive(each.fix_id, serve.env) or each.obstacle
        if feature and not why_not:
            why_not = f"padding does not work with {plain(feature, 80)}"
        words = f"the plugin does not mend it: {why_not}"
        if not why_not:
            words = f"the plugin mends it: {each.cure}"
        yield Finding(
            each.fix_id, "error", each.reason, *record_of(each.fix_id), not why_not, words
        )
