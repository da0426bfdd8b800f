"""The parts of a model that a verdict does not cover."""

from collections.abc import Iterator

from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.tower import TOWERS_THAT_COPE, cuts_tower
from moepad.preflight.text import plain
from moepad.shared.architectures import COVERED, PADDED, REPLICATED_TOWERS


def why_padding_may_not_suffice(d: Deployment) -> str | None:
    """Where a layer does not suit the TP size, layers without rules may not suit it either."""
    around = d.model.around
    if around.architecture in COVERED:
        return None
    return (
        f"the plugin pads what is named here, but {around.architecture or 'this model'} has layers "
        f"without rules, which TP{d.layout.tp} may not suit either. `VLLM_MOEPAD_DRY_RUN=1 vllm "
        "serve` builds them"
    )


def left_out(d: Deployment) -> Iterator[str]:
    """A separate draft, and the parts that TP cuts and that no rule has judged."""
    around, ranks = d.model.around, d.layout.tp
    name, covered = around.architecture or "this model", around.architecture in (*COVERED, *PADDED)
    if d.serve.draft_is_a_model and not d.serve.draft.endswith("mtp"):
        yield f"the {plain(d.serve.draft)} draft, which is a model of its own"
    if ranks == 1:
        return
    if not covered:
        yield f"the attention, the other layers of its own and the weight loader of {name}"
    elif not d.model.heads:
        yield "attention, whose heads the config does not give"
    if around.own.unruled:
        yield around.own.unruled
    if not around.vocab:
        yield "the vocabulary, whose size the config does not give"
    model_type, sizes = around.tower
    cut = (size for key, size in sizes if key.endswith(("heads", "intermediate_size")))
    ruled = model_type in (*REPLICATED_TOWERS, *TOWERS_THAT_COPE)
    if cuts_tower(d) and not ruled and any(size % ranks for size in cut):
        yield f"the vision tower, whose sizes {ranks} TP ranks do not divide"
