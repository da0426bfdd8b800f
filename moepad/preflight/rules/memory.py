"""What the fullest GPU holds, estimated from the config."""

from collections.abc import Iterator
from itertools import cycle, islice
from statistics import fmean

from moepad.preflight.names import Method
from moepad.preflight.rules.around import (
    head_plans,
    mlp_width,
    vocab_rows,
)
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.sizes import StockLayer, experts_gib
from moepad.preflight.rules.tower import tower_ranks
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
    matrices = 2 + (gated or kind.mixer is Mixer.MAMBA)
    return hidden * (matrices * heads * kind.columns + 2 * groups * kind.group_rows)


def _layers_bits(d: Deployment) -> float:
    """The bits of all decoder layers, without their routed experts."""
    around, ranks, matrices = d.model.around, d.layout.tp, 2 + d.model.gated
    own = around.own
    grouped = (x for x in head_plans(d) if x.mixer is Mixer.GROUPED_MLA)
    bits = own.whole_bits + own.cut_bits * next((x.slots / x.groups for x in grouped), 1 / ranks)
    for kind, layers, groups, heads in _shares(d):
        bits += (layers - own.mixers) * _mixer_weights(d, kind, groups, heads) * kind.format.bits
    for mlp, cut in ((around.dense, True), (around.shared, not d.sequence_parallel)):
        width = mlp_width(d, mlp, ranks if cut else 1)
        bits += mlp.layers * matrices * around.hidden * width * mlp.format.bits
    return bits + 16 * around.hidden * d.model.moe_layers * d.model.experts


def _for_scales(layer: StockLayer | None) -> float:
    """How much more integer experts take for zero points, and for groups that vLLM has halved."""
    if layer is None or not (group := layer.d.quant.group):
        return 1
    quant = layer.d.quant
    word = quant.bytes_per_weight - 2 / group
    scales = (2 + word * quant.zeros) * layer.built.finer / group
    return (word + scales) / quant.bytes_per_weight


def weights_gib(d: Deployment, layer: StockLayer | None) -> float:
    """`layer` has the experts' padding, where vLLM would build one. A draft is left out."""
    around, layout = d.model.around, d.layout
    hidden, width = d.model.hidden, d.model.intermediate / layout.shards
    if layer:
        widths = layer.own_widths or (layer.allocated.intermediate,)
        turns = islice(cycle(sorted(widths, reverse=True)), d.model.moe_layers)
        hidden, width = layer.allocated.hidden, fmean(turns)
    stage = -(-around.layers // layout.pp) / (around.layers or 1)
    tables = 1 if around.tied or layout.pp > 1 else 1 + around.own.head_bits / 16
    embeddings = tables * vocab_rows(around.vocab, layout.tp) // layout.tp * around.hidden
    tower = around.own.tower / tower_ranks(d) + around.own.whole_tower
    tower *= not d.serve.other_flags.get("language-model-only")
    halved = d.quant.method is Method.AT_LOAD and "fp8" in d.serve.quantization
    others = _layers_bits(d) / (16 if halved else 8) * stage + 2 * (embeddings + tower)
    return experts_gib(d, hidden, width) * _for_scales(layer) + others / 2**30


def kv_bytes(d: Deployment) -> float:
    """The KV cache of one token, at 16 bits and with no sliding window."""
    _, keys, rotary = d.model.around.latent
    shares = (
        (kind._replace(columns=kind.head_rows), layers, 1)  # its groups share one KV head
        if kind.mixer is Mixer.GROUPED_MLA
        else (kind, layers, groups)
        for kind, layers, groups, _ in _shares(d)
    )
    sizes = (
        layers * (keys + rotary if kind.mixer is Mixer.MLA else 2 * groups * kind.columns)
        for kind, layers, groups in shares
        if not kind.mixer.has_state
    )
    return 2 * sum(sizes) / d.layout.pp
