"""What `align-shards` makes of a layer that stock vLLM cannot run, or runs slowly."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from moepad.preflight.errors import NoBackendError, NotModelledError
from moepad.preflight.findings.finding import Finding, find, why_inactive
from moepad.preflight.findings.limits import LIMITS, VLLM
from moepad.preflight.names import Backend, Storage
from moepad.preflight.rules.backend import refines_blocks
from moepad.preflight.rules.deployment import Deployment, Sizes
from moepad.preflight.rules.integers import falls_back
from moepad.preflight.rules.sizes import StockLayer, build_layer
from moepad.shared.alignment import HIDDEN_TILE, TILE, Align, Widths, aligned_width, pays_for_speed
from moepad.shared.padding import fits_whole_groups, round_up
from moepad.shared.settings import ALIGN, Settings

FIX = "align-shards"
_TILES = [
    limit
    for limit in LIMITS
    if (limit.severity == "error" or limit.id == "aiter-alignment")
    and limit.id != "gate-up-padding"
]
ABOUT_THE_SIZE = {FIX, "no-backend", "split-quant-group", *(limit.id for limit in _TILES)}


def _fitting(d: Deployment, sizes: Sizes) -> StockLayer | None:
    try:
        layer = build_layer(replace(d, aligned=sizes))
    except (NoBackendError, NotModelledError):
        return None
    return None if any(limit.breach(layer) for limit in _TILES) else layer


def _with_own_widths(layer: StockLayer) -> StockLayer:
    d, name = layer.d, layer.backend.name
    # The fix knows a kernel by its class: MXFP4's Triton is another, and until 0.27 the integers'
    # has none.
    unknown = d.quant.storage is Storage.MXFP4 or (
        d.quant.storage is Storage.INTEGERS and d.release <= 26
    )
    any_width = name is Backend.MARLIN or (name is Backend.TRITON and not unknown)
    if not any_width or Settings.from_env(d.serve.env).widths is Widths.EQUAL:
        return layer

    @cache
    def narrowest(*widths: int) -> int:
        trials = (_fitting(d, Sizes(d.hidden, width)) for width in widths if width < d.shard)
        fits = (trial for trial in trials if trial and trial.backend == layer.backend)
        return next(fits, layer).allocated.intermediate

    size, ranks = d.model.intermediate, d.layout.shards
    own = tuple(
        narrowest(
            *(
                _clear_of_one_group(d, aligned_width(size, ranks, d.quant.unit, tile, seat))
                for tile in (TILE, 2 * TILE)
            )
        )
        for seat in range(ranks)
    )
    return layer._replace(own_widths=own) if len(set(own)) > 1 else layer


def _clear_of_one_group(d: Deployment, width: int) -> int:
    misread = width == d.quant.group and why_inactive("int4-w13-scales", d.serve.env)
    return 2 * width if misread else width


def _aligned_layer(d: Deployment) -> StockLayer | None:
    """At the smallest sizes that vLLM builds and the kernel takes, as the fix finds them."""
    group, given = d.quant.unit, d.model.hidden
    for hidden in dict.fromkeys((given, round_up(given, HIDDEN_TILE))):
        if hidden % group and hidden % HIDDEN_TILE:
            continue
        for tile in (TILE, 2 * TILE):
            width = _clear_of_one_group(
                d, aligned_width(d.model.intermediate, d.layout.shards, group, tile)
            )
            if layer := _fitting(d, Sizes(hidden, width)):
                return _with_own_widths(layer)
    return None


def _widths(layer: StockLayer) -> str:
    live = " or ".join(map(str, sorted(set(layer.live), reverse=True)))
    widths = sorted({layer.allocated.intermediate, *layer.own_widths}, reverse=True)
    allocated = " or ".join(map(str, widths))
    hidden = f", with a hidden size of {layer.allocated.hidden}" * (
        layer.d.hidden != layer.d.model.hidden
    )
    return (
        f"ranks hold {live} columns in {allocated} on {layer.backend.name}"
        f"{hidden}; padding takes up to {max(layer.padding_gib):.2f} GiB a GPU"
    )


def _for_speed(stock: StockLayer) -> tuple[list[Finding], StockLayer | None]:
    d = stock.d
    slow = stock.backend.name is Backend.TRITON and (falls_back(d) or refines_blocks(d))
    layer = _aligned_layer(d) if slow and not d.model.family.own_loader else None
    if layer is None or falls_back(layer.d) or why_inactive(FIX, d.serve.env):
        return [], None
    if not pays_for_speed(d.shard, layer.d.shard):
        return [], None
    chosen = Settings.from_env(d.serve.env).align is Align.FAST
    advice = Finding(
        "slow-fallback",
        "note",
        f"shards of {d.shard} run on a slow Triton kernel. With {ALIGN}=fast, {_widths(layer)}",
        "the output is right; docs/cost.md has the speed that padding wins",
        f"{VLLM}/blob/main/vllm/model_executor/layers/fused_moe/fused_moe.py",
        chosen,
        f"the plugin pads it, since {ALIGN}=fast" if chosen else f"set {ALIGN}=fast",
    )
    return [advice], layer if chosen else None


def with_alignment(
    d: Deployment, stock: StockLayer | None, findings: Sequence[Finding]
) -> tuple[list[Finding], StockLayer | None]:
    """`findings`, saying what the fix does about each; and the layer that it builds, if it acts."""
    findings = [_shared_expert(d, f) if f.id == "shared-expert-split" else f for f in findings]
    sized = [f for f in findings if f.id == FIX or (f.id in ABOUT_THE_SIZE and not f.handled)]
    # That one's own fix is off, but would have room: `align-shards` leaves those layouts to it.
    if stock and fits_whole_groups(
        d.model.intermediate, d.layout.shards, d.quant.unit, stock.created.intermediate
    ):
        sized = [f for f in sized if f.id != "split-quant-group"]
    # Where AITER may find a kernel itself, the fix pads only on the operator's word.
    doubts = [f for f in sized if f.id == "aiter-alignment" and f.severity == "warning"]
    if doubts == sized != [] and Settings.from_env(d.serve.env).align is not Align.FAST:
        words = f"{FIX} pads it only with {ALIGN}=fast, since stock vLLM may run it"
        return [f._replace(plugin=words) if f in doubts else f for f in findings], None
    if not sized:
        advice, layer = _for_speed(stock) if stock else ([], None)
        return [*findings, *advice], layer
    layer, why_not = _aligned_layer(d), why_inactive(FIX, d.serve.env)
    if layer and d.model.family.own_loader:
        why_not = why_not or f"{d.model.family.name} slices its experts itself"
    if layer is None or why_not:
        words = f"{FIX} does not mend it: {why_not or 'vLLM builds the layer at no aligned size'}"
        kept = [f for f in sized if layer is None and f.id == "no-backend"]
        return [
            f._replace(handled=False, plugin=words) if f in sized and f not in kept else f
            for f in findings
        ], None
    mended = f"the plugin mends it with {FIX}: {_widths(layer)}"
    findings = [f._replace(handled=True, plugin=mended) if f in sized else f for f in findings]
    known = {finding.id for finding in findings}
    left = [f for f in find(layer) if f.severity != "note" and not f.handled and f.id not in known]
    return [*findings, *left], layer


def _shared_expert(d: Deployment, finding: Finding) -> Finding:
    if why_not := why_inactive(FIX, d.serve.env):
        return finding._replace(plugin=f"{FIX} does not mend it: {why_not}")
    width = round_up(d.model.shared_size, d.model.shared_block * d.layout.tp) // d.layout.tp
    return finding._replace(
        handled=True, plugin=f"the plugin mends it with {FIX}: each rank allocates {width} columns"
    )
