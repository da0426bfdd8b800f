"""Has vLLM build a layer's routed experts as the planner says.

vLLM picks a layer's method and kernel from its size, and only a built layer shows what they need.
So stock vLLM builds it first, and a layer that needs no plan stays exactly that. Any other is
dropped while still empty, tried at other sizes without memory, and built again.
"""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from moepad.load_fix.reshard import built, conversion, halves, loads, ranks, saved_shards, tiles
from moepad.load_fix.reshard.faults import WITH_EP
from moepad.load_fix.reshard.rebuild import restorer
from moepad.load_fix.reshard.widen import REFUSALS
from moepad.shared import fix_log, plan
from moepad.shared.fix import Fault, Function, Patch
from moepad.shared.layers import (
    FUSED_MOE,
    encoding_of,
    engine_setting,
    load_format,
    logical_intermediate,
)
from moepad.shared.padding import round_up
from moepad.shared.plan import ALIGN_SHARDS, SPLIT_QUANT_GROUP, Built, Layer, Plan, Refusal, Sizes
from moepad.shared.protocols import MoEConfig, RoutedExperts
from moepad.shared.settings import DISABLE, Align, Settings
from moepad.shared.state import Share, remember, state_of

_FIXES = (SPLIT_QUANT_GROUP, ALIGN_SHARDS)
_ANY_FORMATS_WIDTH = 256


class _Builder:
    """Builds one layer as often as needed, each time from the state in which it came."""

    def __init__(
        self, layer: RoutedExperts, config: MoEConfig, construct: Function, quant_config: Any
    ) -> None:
        self.layer, self.config = layer, config
        self._construct, self._quant_config = construct, quant_config
        self._restore = restorer(layer, config)
        self.tried = False

    def build(self, sizes: Sizes | None = None, finer: int = 1) -> None:
        self._restore()
        if sizes:
            config, (hidden, width) = self.config, sizes
            logical = logical_intermediate(config)
            remember(config, state_of(config)._replace(checkpoint_size=logical))
            # To vLLM it is a wider checkpoint, in which no column is padding that may be skipped.
            config.intermediate_size, config.hidden_dim = width * config.tp_size, hidden
            config.intermediate_size_per_partition = width
            config.intermediate_size_per_partition_unpadded = width
        self._construct(halves.with_finer_groups(self._quant_config, finer))

    def builds(self, sizes: Sizes, finer: int = 1) -> bool:
        import torch

        self.tried = True
        try:
            with torch.device("meta"):
                self.build(sizes, finer)
        except REFUSALS:
            return False
        return True

    def convert(self, hidden: int) -> None:
        """Has vLLM convert an empty layer for its kernel, as it would once that had loaded."""
        import torch

        self.tried = True
        self.build(Sizes(hidden, _ANY_FORMATS_WIDTH))
        with torch.device("cpu"):
            self.layer.quant_method.process_weights_after_loading(self.layer)


class _Decision(NamedTuple):
    spec: Layer
    outcome: Plan | Refusal | None
    stock: Built | None = None


def _decide(builder: _Builder, name: str, refused: bool) -> _Decision | None:
    """None if vLLM refuses the layer at every size."""
    layer = builder.layer
    if refused:
        given = builder.config.hidden_dim_unpadded
        hiddens = dict.fromkeys((given, round_up(given, plan.HIDDEN_TILE)))
        if not any(builder.builds(Sizes(hidden, _ANY_FORMATS_WIDTH)) for hidden in hiddens):
            return None
    spec = built.read_layer(layer)
    if not refused and fix_log.is_patched(ALIGN_SHARDS) and built.loses_zero_points_under_ep(layer):
        reason = "vLLM's Triton fallback for AWQ and GPTQ would crash on the zero points"
        return _Decision(
            spec, Refusal(ALIGN_SHARDS, f"{reason}. Drop --enable-expert-parallel", "")
        )
    stock = None if refused else built.read_built(layer, spec, stock=True)

    convert = partial(builder.convert, round_up(spec.sizes.hidden, plan.HIDDEN_TILE))
    if fix_log.is_patched(ALIGN_SHARDS) and (crash := conversion.crash(layer, spec, convert)):
        return _Decision(spec, Refusal(ALIGN_SHARDS, crash, ""))

    def trial(sizes: Sizes) -> Built | None:
        return built.read_built(layer, spec, stock=False) if builder.builds(sizes) else None

    def halved(sizes: Sizes) -> Built | None:
        """A config may name the layer's group size in a place of its own."""
        taken = builder.builds(sizes, 2) and encoding_of(layer) == spec.encoding.finer(2)
        return built.read_built(layer, spec, stock=False) if taken else None

    idle = {fix for fix in _FIXES if not fix_log.is_patched(fix)}
    idle |= {fix for fix in ("int4-w13-scales",) if not fix_log.is_installed(fix)}
    settings = Settings.from_env()._replace(disabled=frozenset(idle))
    held, may_halve = None, True
    if settings.align is Align.FAST and saved_shards.follows_record():
        held = saved_shards.read_record().get(name)
        settings = settings._replace(align=Align.FAST if held else Align.NEEDED)
        may_halve = bool(held and held.finer > 1)
    outcome = plan.plan(spec, stock, trial, settings, halved if may_halve else None, bool(held))
    if outcome is None and stock and (stock.slow or plan.missed_tile(spec, stock)):
        ranks.tell_of_stock_columns(builder.config, name)  # another may have `fast`
    return _Decision(spec, outcome, stock)


def _refusal(name: str, spec: Layer, refusal: Refusal, vllm_says: str) -> str:
    fix_id, reason, obstacle = refusal
    if not obstacle:
        return f"moepad: {fix_id}: {name}: {reason}."
    multiple = spec.encoding.unit
    if fix_id == ALIGN_SHARDS:
        multiple = plan.padded_width(range(1), multiple)
    sizes = ", ".join(map(str, plan.working_ranks(spec.sizes.intermediate, multiple)))
    cure = "Add --enable-expert-parallel" + (
        f", or make TP x DP x PCP one of {sizes}" if sizes else ""
    )
    return (
        f"moepad: {fix_id}: {name}: {reason}{vllm_says}, and the columns cannot be moved, since "
        f"{obstacle}. {cure if spec.ranks > 1 else 'Use another --moe-backend'}. "
        f"({DISABLE}={fix_id} turns this check off.)"
    )


def _aligned_so_far() -> int:
    layers = engine_setting("compilation_config.static_forward_context", {}).values()
    configs = (each.moe_config for each in layers if hasattr(each, "routed_experts"))
    return sum(state_of(config).resharded_by == ALIGN_SHARDS for config in configs)


def _fault_of(spec: Layer, stock: Built | None, chosen: Plan) -> Fault | None:
    if chosen.for_speed:
        return None
    found = stock and plan.stock_fault(spec, stock)
    certain = bool(found or not stock or spec.sizes.intermediate % spec.ranks)
    return Fault(chosen.reason, WITH_EP, found.finding if found else "", certain)


def _apply(builder: _Builder, name: str, spec: Layer, stock: Built | None, chosen: Plan) -> None:
    fix_log.commit(chosen.fix_id)
    config, logical, number = builder.config, spec.sizes.intermediate, builder.config.tp_rank
    if chosen.own_widths and saved_shards.need_equal_widths():
        chosen = chosen.with_equal_widths()
    fits_stock = stock is not None and chosen.has_shapes_of(stock) and not chosen.for_speed
    if fits_stock and load_format() == "tensorizer":
        why = "tensorizer's files do not say whether they were sharded as stock vLLM does"
        raise fix_log.RefusedError(_refusal(name, spec, Refusal(*chosen[:2], why), ""))
    if chosen.own_widths:
        sizes = (logical, spec.ranks, spec.encoding.finer(chosen.finer).unit)
        number = plan.shard_in_layer(number, _aligned_so_far(), *sizes)
    columns, width = chosen.columns[number], chosen.widths[number]
    if chosen.fix_id == ALIGN_SHARDS:
        builder.build(Sizes(chosen.hidden, width), chosen.finer)
    else:
        if builder.tried:
            builder.build()
        # Kernels that are told the unpadded size would skip the rest of the last group.
        config.intermediate_size_per_partition_unpadded = len(columns)
    state = state_of(config)._replace(
        share=Share(logical, columns),
        resharded_by=chosen.fix_id,
        own_width=chosen.own_widths,
        finer=chosen.finer,
        for_speed=chosen.for_speed,
        fault=_fault_of(spec, stock, chosen),
        fits_stock=fits_stock,
    )
    remember(config, state)
    held = f"columns {columns.start} to {columns.stop}" if columns else "none of the columns"
    zeros = f", padded with zeros to a width of {width}" if width > len(columns) else ""
    hidden = (
        f"; the hidden size is padded to {chosen.hidden}" if chosen.hidden != spec.sizes[0] else ""
    )
    groups = f", in groups of {spec.encoding.group // chosen.finer}" if chosen.finer > 1 else ""
    effect = f"{chosen.reason}, so this rank holds {held}{groups}{zeros}{hidden}"
    loads.widen_loads(builder.layer, spec.encoding, effect)


def _tune(layer: RoutedExperts, spec: Layer) -> None:
    settings = Settings.from_env()
    if settings.align is Align.FAST and fix_log.is_patched(ALIGN_SHARDS):
        block = plan.tuned_block(spec, built.read_built(layer, spec, stock=False), settings)
        if block and tiles.on_hopper():
            tiles.ask_for(layer.moe_config, block)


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

        builder, vllm_says = _Builder(layer, moe_config, construct, quant_config), ""
        try:
            construct(quant_config)
        except REFUSALS as error:  # not kept, since its frames would keep the weights alive
            if not fix_log.is_patched(ALIGN_SHARDS):
                raise
            vllm_says = f" ({' '.join(str(error).split())[:160].rstrip('.') or repr(error)})"
        try:
            spec, outcome, stock = _decide(builder, layer_name, bool(vllm_says)) or (None,) * 3
        except fix_log.RefusedError:
            raise
        except Exception as error:
            spec = outcome = stock = None
            problem = f"it cannot read this vLLM's MoE layer ({error!r})"
            # Sizes are tried only for a layer that stock vLLM would not run well as it is.
            if builder.tried and not vllm_says:
                fix_log.commit(ALIGN_SHARDS)
            for fix_id in filter(fix_log.is_patched, _FIXES):
                fix_log.unrecognised(fix_id, problem)
        message = ""
        if spec and isinstance(outcome, Refusal):
            message = _refusal(layer_name, spec, outcome, vllm_says)
            if vllm_says and outcome.obstacle != plan.NO_SIZE:
                raise fix_log.RefusedError(message)
        if spec and isinstance(outcome, Plan):
            _apply(builder, layer_name, spec, stock, outcome)
        elif builder.tried or vllm_says:
            builder.build()  # If vLLM refused, it was not about the size, and it does so again.
        if message:
            loads.refuse(layer, message)
        elif spec:
            fix_log.decide(ALIGN_SHARDS, _tune, layer, spec)

    return init


def _note_checkpoint_size(config: MoEConfig) -> None:
    """Kimi-K3 asks for at least 256 columns a TP rank. Through 0.34 it tells the layer its true
    size only once that is built, and then forgets DP."""
    with suppress(AttributeError, TypeError):  # no model, or one without these fields
        text = engine_setting("model_config.hf_text_config")
        floor = getattr(text, "min_moe_intermediate_per_partition", 256)
        asked = floor * engine_setting("parallel_config.tensor_parallel_size")
        size = text.moe_intermediate_size
        if text.model_type.startswith("kimi") and size < config.intermediate_size == asked:
            remember(config, state_of(config)._replace(checkpoint_size=size))


def _round_to_ranks(config: MoEConfig) -> None:
    """vLLM asserts that the ranks divide the size, before there is a layer to plan for."""
    asked, state = config.intermediate_size, state_of(config)
    if asked % config.tp_size:
        fix_log.commit(ALIGN_SHARDS)
        remember(config, state._replace(checkpoint_size=state.checkpoint_size or asked))
        config.intermediate_size = round_up(asked, config.tp_size)


def _wrap_config(original: Function) -> Function:
    def post_init(config: MoEConfig, *args: Any, **kwargs: Any) -> None:
        _note_checkpoint_size(config)
        if fix_log.is_patched(ALIGN_SHARDS):
            fix_log.decide(ALIGN_SHARDS, _round_to_ranks, config)
        original(config, *args, **kwargs)

    return post_init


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
    Patch(f"{FUSED_MOE}.config", "FusedMoEConfig.__post_init__", _wrap_config),
)
