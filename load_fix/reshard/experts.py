"""Has vLLM build a layer's routed experts as the planner says.

vLLM picks a layer's method and kernel from its size, and only a built layer shows what they need.
So stock vLLM builds it first, and a layer that needs no plan stays exactly that. Any other is
dropped while still empty, tried at other sizes without memory, and built again.
"""

from functools import partial
from typing import Any, NamedTuple

from moepad.load_fix.decode import warmup
from moepad.load_fix.reshard import (
    built,
    conversion,
    experts_config,
    loads,
    ranks,
    saved_shards,
    tiles,
)
from moepad.load_fix.reshard.experts_builder import ANY_FORMATS_WIDTH, ExpertsBuilder
from moepad.load_fix.reshard.faults import WITH_EP
from moepad.load_fix.reshard.widen import REFUSALS, refusal_in_brief
from moepad.shared import fix_log, plan
from moepad.shared.fix import Fault, Function, Patch
from moepad.shared.layers import (
    FUSED_MOE,
    encoding_of,
    engine_setting,
    load_format,
)
from moepad.shared.padding import round_up
from moepad.shared.plan import ALIGN_SHARDS, SPLIT_QUANT_GROUP, Built, Layer, Plan, Refusal, Sizes
from moepad.shared.protocols import MoEConfig, RoutedExperts
from moepad.shared.settings import DISABLE, Align, Settings
from moepad.shared.state import Share, remember, state_of

_FIXES = (SPLIT_QUANT_GROUP, ALIGN_SHARDS)
_ZERO_POINTS_UNDER_EP = (
    "vLLM's Triton fallback for AWQ and GPTQ would crash on the zero points. "
    "Drop --enable-expert-parallel"
)


class _Decision(NamedTuple):
    spec: Layer
    outcome: Plan | Refusal | None
    """None leaves the layer as stock vLLM builds it."""
    stock: Built | None = None
    """None where stock vLLM refuses it."""


def _builds_at_some_size(builder: ExpertsBuilder) -> bool:
    given = builder.config.hidden_dim_unpadded
    hiddens = dict.fromkeys((given, round_up(given, plan.HIDDEN_TILE)))
    return any(builder.builds(Sizes(hidden, ANY_FORMATS_WIDTH)) for hidden in hiddens)


def _settings_for(name: str) -> tuple[Settings, saved_shards.Held | None]:
    """The planner's settings, and what the record of saved shards says of this layer, if anything.

    Saved shards are loaded as they were saved, so there the record decides whether `fast` acts.
    """
    idle = {fix_id for fix_id in _FIXES if not fix_log.is_patched(fix_id)}
    if not fix_log.is_installed("int4-w13-scales"):
        idle.add("int4-w13-scales")
    settings = Settings.from_env()._replace(disabled=frozenset(idle))
    if settings.align is not Align.FAST or not saved_shards.follows_record():
        return settings, None
    saved = saved_shards.read_record().get(name)
    return settings._replace(align=Align.FAST if saved else Align.NEEDED), saved


def _ask_planner(
    builder: ExpertsBuilder, name: str, spec: Layer, stock: Built | None
) -> Plan | Refusal | None:
    layer = builder.layer

    def build(sizes: Sizes) -> Built | None:
        return built.read_built(layer, spec, stock=False) if builder.builds(sizes) else None

    def build_halved(sizes: Sizes) -> Built | None:
        # A config may name the layer's group size in a place of its own, which we did not halve.
        taken = builder.builds(sizes, 2) and encoding_of(layer) == spec.encoding.finer(2)
        return built.read_built(layer, spec, stock=False) if taken else None

    settings, saved = _settings_for(name)
    may_halve = saved is None or saved.finer > 1
    return plan.plan(spec, stock, build, settings, build_halved if may_halve else None, bool(saved))


def _decide(builder: ExpertsBuilder, name: str, stock_refuses: bool) -> _Decision | None:
    """None if vLLM refuses the layer at every size."""
    if stock_refuses and not _builds_at_some_size(builder):
        return None
    layer, may_align = builder.layer, fix_log.is_patched(ALIGN_SHARDS)
    spec = built.read_layer(layer)
    if may_align and not stock_refuses and built.loses_zero_points_under_ep(layer):
        return _Decision(spec, Refusal(ALIGN_SHARDS, _ZERO_POINTS_UNDER_EP, ""))
    stock = None if stock_refuses else built.read_built(layer, spec, stock=True)
    convert = partial(builder.convert, round_up(spec.sizes.hidden, plan.HIDDEN_TILE))
    if may_align and (crash := conversion.crash(layer, spec, convert)):
        return _Decision(spec, Refusal(ALIGN_SHARDS, crash, ""))
    outcome = _ask_planner(builder, name, spec, stock)
    if outcome is None and stock and (stock.slow or plan.missed_tile(spec, stock)):
        ranks.tell_of_stock_columns(builder.config, name)  # another rank may have `fast`
    return _Decision(spec, outcome, stock)


def _decide_or_stand_down(
    builder: ExpertsBuilder, name: str, stock_refuses: bool
) -> _Decision | None:
    """None also on a vLLM whose layer cannot be read. The guard then judges what is left."""
    try:
        return _decide(builder, name, stock_refuses)
    except fix_log.RefusedError:
        raise
    except Exception as error:
        # Sizes are tried only for a layer that stock vLLM would not run well as it is.
        if builder.tried and not stock_refuses:
            fix_log.commit(ALIGN_SHARDS)
        for fix_id in filter(fix_log.is_patched, _FIXES):
            fix_log.unrecognised(fix_id, f"it cannot read this vLLM's MoE layer ({error!r})")
        return None


def _refusal_message(name: str, spec: Layer, refusal: Refusal, vllm_says: str = "") -> str:
    fix_id, reason, obstacle = refusal
    if not obstacle:
        return f"moepad: {fix_id}: {name}: {reason}."
    multiple = spec.encoding.unit
    if fix_id == ALIGN_SHARDS:
        multiple = plan.padded_width(range(1), multiple)
    cure = "Add --enable-expert-parallel"
    if spec.ranks == 1:
        cure = "Use another --moe-backend"
    elif sizes := plan.working_ranks(spec.sizes.intermediate, multiple):
        cure += f", or make TP x DP x PCP one of {', '.join(map(str, sizes))}"
    if vllm_says:
        reason += f" ({vllm_says})"
    return (
        f"moepad: {fix_id}: {name}: {reason}, and the columns cannot be moved, since {obstacle}. "
        f"{cure}. ({DISABLE}={fix_id} turns this check off.)"
    )


def _aligned_so_far() -> int:
    """How many of this engine's layers `align-shards` has acted on."""
    layers = engine_setting("compilation_config.static_forward_context", {}).values()
    configs = (each.moe_config for each in layers if hasattr(each, "routed_experts"))
    return sum(state_of(config).resharded_by == ALIGN_SHARDS for config in configs)


def _fault_of(spec: Layer, stock: Built | None, chosen: Plan) -> Fault | None:
    """What the plan mends, for the guard."""
    if chosen.for_speed:
        return None
    found = stock and plan.stock_fault(spec, stock)
    certain = bool(found or not stock or spec.sizes.intermediate % spec.ranks)
    return Fault(chosen.reason, WITH_EP, found.finding if found else "", certain)


def _in_words(spec: Layer, chosen: Plan, columns: range, width: int) -> str:
    """What the log says when the fix takes effect."""
    held = f"columns {columns.start} to {columns.stop}" if columns else "none of the columns"
    words = f"{chosen.reason}, so this rank holds {held}"
    if chosen.finer > 1:
        words += f", in groups of {spec.encoding.group // chosen.finer}"
    if width > len(columns):
        words += f", padded with zeros to a width of {width}"
    if chosen.hidden != spec.sizes.hidden:
        words += f"; the hidden size is padded to {chosen.hidden}"
    return words


def _own_shard(config: MoEConfig, spec: Layer, chosen: Plan) -> int:
    """Which of the plan's shards this rank takes."""
    if not chosen.own_widths:
        return config.tp_rank
    logical, group = spec.sizes.intermediate, spec.encoding.finer(chosen.finer).unit
    return plan.shard_in_layer(config.tp_rank, _aligned_so_far(), logical, spec.ranks, group)


def _apply(
    builder: ExpertsBuilder, name: str, spec: Layer, stock: Built | None, chosen: Plan
) -> None:
    """Builds this rank's shard of the plan, and has its tensors widened as they load."""
    fix_log.commit(chosen.fix_id)
    config = builder.config
    if chosen.own_widths and saved_shards.need_equal_widths():
        chosen = chosen.with_equal_widths()
    fits_stock = stock is not None and chosen.has_shapes_of(stock) and not chosen.for_speed
    if fits_stock and load_format() == "tensorizer":
        why = "tensorizer's files do not say whether they were sharded as stock vLLM does"
        refusal = Refusal(chosen.fix_id, chosen.reason, why)
        raise fix_log.RefusedError(_refusal_message(name, spec, refusal))
    shard = _own_shard(config, spec, chosen)
    columns, width = chosen.columns[shard], chosen.widths[shard]
    if chosen.fix_id == ALIGN_SHARDS:
        builder.build(Sizes(chosen.hidden, width), chosen.finer)
    else:
        if builder.tried:
            builder.build()
        # Kernels that are told the unpadded size would skip the rest of the last group.
        config.intermediate_size_per_partition_unpadded = len(columns)
    state = state_of(config)._replace(
        share=Share(spec.sizes.intermediate, columns),
        resharded_by=chosen.fix_id,
        own_width=chosen.own_widths,
        finer=chosen.finer,
        for_speed=chosen.for_speed,
        fault=_fault_of(spec, stock, chosen),
        fits_stock=fits_stock,
    )
    remember(config, state)
    loads.widen_loads(builder.layer, spec.encoding, _in_words(spec, chosen, columns, width))


def _tune(layer: RoutedExperts, spec: Layer) -> None:
    """Under `fast`, has the decode kernel tried, and gives Triton tiles for narrow shards."""
    settings = Settings.from_env()
    if settings.align is Align.FAST and fix_log.is_patched(ALIGN_SHARDS):
        warmup.install()
        block = plan.tuned_block(spec, built.read_built(layer, spec, stock=False), settings)
        if block and tiles.on_hopper():
            tiles.ask_for(layer.moe_config, block)


def _build_as_stock(builder: ExpertsBuilder) -> str:
    """Returns why vLLM refuses the layer, or nothing if it has built it."""
    try:
        builder.construct_first()
    except REFUSALS as error:  # not kept, since its frames would keep the weights alive
        if not fix_log.is_patched(ALIGN_SHARDS):
            raise
        return refusal_in_brief(error) or repr(error)
    return ""


def _build_as_planned(builder: ExpertsBuilder, name: str) -> None:
    vllm_says = _build_as_stock(builder)
    decision = _decide_or_stand_down(builder, name, bool(vllm_says))

    def back_to_stock() -> None:
        """If vLLM had refused the layer, that was not about its size, and it does so again."""
        if builder.tried or vllm_says:
            builder.build()

    if decision is None:
        back_to_stock()
        return
    spec, outcome, stock = decision
    if isinstance(outcome, Refusal):
        message = _refusal_message(name, spec, outcome, vllm_says)
        if vllm_says and outcome.obstacle != plan.NO_SIZE:
            raise fix_log.RefusedError(message)
        back_to_stock()
        loads.refuse(builder.layer, message)
        return
    if outcome is None:
        back_to_stock()
    else:
        _apply(builder, name, spec, stock, outcome)
    fix_log.decide(ALIGN_SHARDS, _tune, builder.layer, spec)


def _wrap_layer(original: Function) -> Function:
    def init(
        layer: RoutedExperts,
        layer_name: str,
        moe_config: MoEConfig,
        quant_config: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        def construct(quant_config: Any) -> None:
            original(layer, layer_name, moe_config, quant_config, *args, **kwargs)

        _build_as_planned(ExpertsBuilder(layer, moe_config, construct, quant_config), layer_name)

    return init


_LAYER = f"{FUSED_MOE}.routed_experts"
_LOADER = ("self", "param", "loaded_weight", "weight_name", "shard_id", "expert_id")
PATCHES = (
    Patch(_LAYER, "RoutedExperts.weight_loader", None, _LOADER),
    Patch(
        _LAYER,
        "RoutedExperts.__init__",
        _wrap_layer,
        ("self", "layer_name", "moe_config", "quant_config"),
    ),
    *experts_config.PATCHES,
)
