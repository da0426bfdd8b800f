"""What the planner makes of a layer, given the kernels that the rules predict."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from moepad.preflight.errors import NoBackendError, NotModelledError
from moepad.preflight.findings.finding import Finding, find, why_inactive
from moepad.preflight.findings.limits import FP8_BLOCK_SPLIT, TILE_LIMITS
from moepad.preflight.findings.speed import speed_notes
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.sizes import StockLayer, build_layer, to_plan
from moepad.shared import plan
from moepad.shared.plan import ALIGN_SHARDS, SPLIT_QUANT_GROUP, Built, Plan, Refusal, Sizes
from moepad.shared.settings import ALIGN, Align, Settings

ABOUT_THE_SIZE = {
    *(ALIGN_SHARDS, SPLIT_QUANT_GROUP, "no-backend"),
    *(limit.id for limit in (FP8_BLOCK_SPLIT, *TILE_LIMITS)),
}
_UNSURE = {limit.id for limit in TILE_LIMITS if limit.severity == "warning"}


def _settings(d: Deployment) -> Settings:
    fixes = (ALIGN_SHARDS, SPLIT_QUANT_GROUP, "int4-w13-scales")
    idle = frozenset(fix for fix in fixes if why_inactive(fix, d.serve.env))
    return Settings.from_env(d.serve.env)._replace(disabled=idle)


def _built_at(d: Deployment, sizes: Sizes, finer: int) -> StockLayer:
    quant = d.quant._replace(group=d.quant.group // finer)
    return build_layer(replace(d, aligned=sizes, quant=quant))


def _plan(d: Deployment, stock: StockLayer | None, align: Align) -> Plan | Refusal | None:
    def predict(finer: int, sizes: Sizes) -> Built | None:
        try:
            return _built_at(d, sizes, finer).built
        except (NoBackendError, NotModelledError):
            return None

    settings = _settings(d)._replace(align=align)
    built = stock.built if stock and not FP8_BLOCK_SPLIT.breach(stock) else None
    return plan.plan(to_plan(d), built, partial(predict, 1), settings, partial(predict, 2))


def _as_planned(d: Deployment, chosen: Plan) -> StockLayer:
    widest, *_ = layers = [
        _built_at(d, Sizes(chosen.hidden, width), chosen.finer)
        for width in dict.fromkeys(chosen.widths)
    ]
    allocated = {layer.d.shard: layer.allocated.intermediate for layer in layers}
    own = tuple(allocated[width] for width in chosen.widths if chosen.own_widths)
    return widest._replace(live=tuple(map(len, chosen.columns)), own_widths=own)


def _in_words(layer: StockLayer) -> str:
    widths = layer.own_widths or [layer.allocated.intermediate] * len(layer.live)
    shards = " and ".join(
        f"{'1 rank gets' if count == 1 else f'{count} ranks get'} {live}"
        + (f" (padded with zeros to {width})" if width > live else "")
        for (live, width), count in Counter(zip(layer.live, widths, strict=True)).items()
    )
    padded = layer.d.hidden != layer.d.model.hidden
    hidden = f", with the hidden size padded to {layer.allocated.hidden}" if padded else ""
    return (
        f"of each expert's {layer.d.model.intermediate} columns, {shards}, on {layer.backend.name}"
        f"{hidden}; padding takes up to "
        f"{max(layer.padding_gib):.2f} GiB a GPU"
    )


def with_speed_notes(
    d: Deployment, stock: StockLayer | None, aligned: StockLayer | None, findings: list[Finding]
) -> list[Finding]:
    """Adds the notes on speed, if the layer runs right as `stock` or as `aligned`."""
    plain, moved = aligned or stock, None
    if not plain or any(f.severity == "error" and not f.handled for f in findings):
        return findings
    chosen = _plan(d, stock, Align.FAST) if stock and stock.built.slow else None
    if stock and isinstance(chosen, Plan) and chosen.for_speed:
        layer = _as_planned(d, chosen)
        halves = (
            f"the groups are halved, to {layer.d.quant.group}, and " if chosen.finer > 1 else ""
        )
        plain, moved = stock, (layer, halves + _in_words(layer))
    return [*findings, *speed_notes(d, plain, moved, _settings(d))]


def with_alignment(
    d: Deployment, stock: StockLayer | None, findings: Sequence[Finding]
) -> tuple[list[Finding], StockLayer | None]:
    """`findings`, saying what the plugin does about each; and the layer that `align-shards` builds
    in place of `stock`, if any."""
    findings = [_shared_expert(d, each) for each in findings]
    align = Settings.from_env(d.serve.env).align
    sized = [
        f for f in findings if f.id in ABOUT_THE_SIZE and (f.severity == "error" or f.id in _UNSURE)
    ]

    def saying(words: str, handled: bool = False) -> list[Finding]:
        return [f._replace(handled=handled, plugin=words) if f in sized else f for f in findings]

    outcome = _plan(d, stock, align)
    if isinstance(outcome, Plan) and outcome.for_speed:
        return findings, _as_planned(d, outcome)
    if isinstance(outcome, Plan) and outcome.fix_id == ALIGN_SHARDS:
        layer = _as_planned(d, outcome)
        findings = saying(f"the plugin mends it with {ALIGN_SHARDS}: {_in_words(layer)}", True)
        known = {finding.id for finding in findings}
        left = (_shared_expert(d, f) for f in find(layer) if f.severity != "note" and not f.handled)
        return [*findings, *(f for f in left if f.id not in known)], layer
    if isinstance(outcome, Refusal):
        sized = [f for f in sized if f.id != "no-backend" or outcome.obstacle != plan.NO_SIZE]
        return saying(f"{outcome.fix_id} does not mend it: {outcome.obstacle}"), None
    sized = [f for f in sized if f.id != SPLIT_QUANT_GROUP]
    if why_not := why_inactive(ALIGN_SHARDS, d.serve.env):
        return saying(f"{ALIGN_SHARDS} does not mend it: {why_not}"), None
    return saying(f"{ALIGN_SHARDS} pads it only with {ALIGN}=fast, as stock may run it"), None


def _shared_expert(d: Deployment, finding: Finding) -> Finding:
    if finding.id != "shared-expert-split":
        return finding
    if why_not := why_inactive(ALIGN_SHARDS, d.serve.env):
        return finding._replace(plugin=f"{ALIGN_SHARDS} does not mend it: {why_not}")
    width = plan.dense_width(d.model.shared_size, d.layout.tp, d.model.shared_block)
    words = f"the plugin mends it with {ALIGN_SHARDS}: each rank allocates {width} columns"
    return finding._replace(handled=True, plugin=words)
