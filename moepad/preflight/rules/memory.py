"""What one GPU holds beside the routed experts, estimated from the config."""

from collections.abc import Iterator

from moepad.preflight.rules.around import cuts_shared_expert, head_plans, mlp_width, vocab_rows
from moepad.preflight.rules.deployment import Deployment
from moepad.shared.head_plan import Heads, Mixer


def _shares(d: Deployment) -> Iterator[tuple[Heads, int, int, int]]:
    """Each kind of layer, how many there are, and the groups and the heads on a rank."""
    plans, ranks = {each.mixer: each for each in head_plans(d)}, d.layout.tp
    for heads, layers in d.model.around.heads:
        if own := plans.get(heads.mixer):
            yield heads, layers, own.slots, own.slots * own.slot_heads
        else:
            yield heads, layers, max(heads.groups // ranks, 1), heads.heads // ranks


def _mixer_weights(d: Deployment, kind: Heads, groups: int, heads: int) -> int:
    around = d.model.around
    hidden, (queries, keys, rotary) = around.hidden, around.latent
    if kind.mixer is Mixer.MLA:
        each = (queries or hidden) * kind.head_rows + keys * kind.group_rows + hidden * kind.columns
        return hidden * (queries + keys + rotary) + heads * each
    gated = bool(around.padded and around.padded.state is Mixer.GATED_DELTA_NET)
    matrices = 2 + (gated or kind.mixer.has_state)
    return hidden * (matrices * heads * kind.columns + 2 * groups * kind.group_rows)


def other_bytes(d: Deployment) -> float:
    """Of the language model's weights. A pipeline's stages are taken to be equal."""
    around, ranks, matrices = d.model.around, d.layout.tp, 2 + d.model.gated
    bits = sum(
        layers * _mixer_weights(d, kind, groups, heads) * kind.format.bits
        for kind, layers, groups, heads in _shares(d)
    )
    for mlp, cut in ((around.dense, True), (around.shared, cuts_shared_expert(d))):
        width = mlp_width(mlp, ranks if cut else 1)
        bits += mlp.layers * matrices * around.hidden * width * mlp.format.bits
    routers = d.model.moe_layers * d.model.experts
    embeddings = (2 - around.tied) * vocab_rows(around.vocab, ranks) // ranks
    return (bits / 8 + 2 * around.hidden * (routers + embeddings)) / d.layout.pp


def kv_bytes(d: Deployment) -> float:
    """For each token, at 16 bits, and with no sliding window."""
    _, keys, rotary = d.model.around.latent
    sizes = (
        layers * (keys + rotary if kind.mixer is Mixer.MLA else 2 * groups * kind.columns)
        for kind, layers, groups, _ in _shares(d)
        if not kind.mixer.has_state
    )
    return 2 * sum(sizes) / d.layout.pp
