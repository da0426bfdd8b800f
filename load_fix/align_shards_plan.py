"""Whether a layer needs `align-shards`, and the sizes that it gets: found by building it on
trial."""

from collections.abc import Callable
from typing import NamedTuple

from moepad.load_fix import misfit, saved_shards
from moepad.shared import fix_log
from moepad.shared.alignment import (
    HIDDEN_TILE,
    TILE,
    Align,
    Widths,
    aligned_width,
    deal,
    pays_for_speed,
    seat_of,
)
from moepad.shared.layers import (
    copies_saved_tensors,
    has_mxfp4_checkpoint,
    is_gpt_oss,
    kernel_of,
    logical_intermediate,
    model_type,
    orders_activations,
)
from moepad.shared.padding import fits_whole_groups, round_up
from moepad.shared.protocols import MoEConfig, RoutedExperts
from moepad.shared.settings import ALIGN, Settings
from moepad.shared.state import Share, remember, state_of

ID = "align-shards"
# How vLLM turns a size down. Anything else, such as running out of memory, is not about the size.
REFUSALS = (ValueError, AssertionError, NotImplementedError)
_ANY_WIDTH = ("MarlinExperts", "TritonExperts", "TritonWNA16Experts")
_TRIAL_WIDTH = 256
"""A multiple of every group and tile."""


class Plan(NamedTuple):
    reason: str
    group: int
    width: int
    hidden: int
    seat: int | None = None
    """The rank whose share this one takes, where the ranks differ in width."""


class Builder:
    """Builds one layer as often as needed, each time from the state in which it came."""

    def __init__(
        self, layer: RoutedExperts, config: MoEConfig, construct: Callable[[], None]
    ) -> None:
        self.layer, self.config, self._construct = layer, config, construct
        self._as_given = [(each, dict(vars(each))) for each in (layer, config)]

    def build(self, plan: Plan | None = None) -> None:
        for each, attributes in self._as_given:
            vars(each).clear()  # which frees the weights of the last attempt
            vars(each).update(attributes)
        if plan:
            config, logical = self.config, logical_intermediate(self.config)
            seat = config.tp_rank if plan.seat is None else plan.seat
            share = Share(logical, deal(logical, config.tp_size, seat, plan.group))
            state = state_of(config)._replace(share=share, resharded_by=ID)
            remember(config, state._replace(own_width=plan.seat is not None))
            # To vLLM it is a wider checkpoint, in which no column is padding that may be skipped.
            config.intermediate_size, config.hidden_dim = plan.width * config.tp_size, plan.hidden
            config.intermediate_size_per_partition = plan.width
            config.intermediate_size_per_partition_unpadded = plan.width
        self._construct()

    def builds(self, plan: Plan) -> bool:
        """A trial, without memory."""
        import torch

        try:
            with torch.device("meta"):
                self.build(plan)
        except REFUSALS:
            return False
        return True


def _has_own_loader(layer: RoutedExperts) -> bool:
    from vllm.model_executor.layers.fused_moe import routed_experts

    return (
        is_gpt_oss(layer.moe_config)
        or model_type().startswith("inkling")  # its MoE block writes into the parameters
        or type(layer).weight_loader is not routed_experts.RoutedExperts.weight_loader
    )


def fault(layer: RoutedExperts) -> str:
    """Why the layer, as stock vLLM built it, would not run right; empty if it would."""
    config, state = layer.moe_config, state_of(layer.moe_config)
    logical, ranks, weights = (
        logical_intermediate(config),
        config.tp_size,
        misfit.read_weights(layer),
    )
    if logical % ranks or (state.share and not state.resharded_by):
        return f"{logical} columns do not divide among {ranks} ranks"
    whole_groups = state.resharded_by or getattr(config, "tp_shard_with_padding", False)
    whole_groups = whole_groups or (is_gpt_oss(config) and has_mxfp4_checkpoint(layer))
    if ranks > 1 and logical % (ranks * weights.group) and not whole_groups:
        room = fits_whole_groups(
            logical, ranks, weights.group, config.intermediate_size_per_partition
        )
        # With room, FP4 is split-quant-group's. With activation ordering, vLLM cuts no scales.
        if not (room and misfit.is_fp4(weights)) and not orders_activations(layer.quant_method):
            return f"{logical} columns over {ranks} ranks would split groups of {weights.group}"
    if misfit.misreads_partial_blocks(layer, weights):
        return "vLLM cannot refine FP8 blocks of which the last is partial"
    tile = misfit.missed_tile(layer, weights)
    # Where stock vLLM may run right, it takes the operator's word to pad, and is never refused.
    opted_in = Settings.from_env().align is Align.FAST
    if tile and (tile.certain or (opted_in and not _has_own_loader(layer))):
        width = config.intermediate_size_per_partition
        return f"{tile.kernel} cannot take {config.hidden_dim} by {width}"
    if misfit.misplaces_zero_points(layer):
        return "vLLM would cut the zero points by the TP rank alone, and the weights by DP too"
    return ""


def _clear_of_one_group(layer: RoutedExperts, width: int) -> int:
    """Without `int4-w13-scales`, Marlin would misread the scales of a rank of one group."""
    weights = misfit.read_weights(layer)
    misread = weights.integers and width == weights.group
    return 2 * width if misread and not fix_log.is_installed("int4-w13-scales") else width


def _plan(builder: Builder, reason: str) -> Plan | None:
    """The smallest sizes at which the layer builds and fits its kernel. None if there are none."""
    layer, config = builder.layer, builder.config
    logical, ranks, given = logical_intermediate(config), config.tp_size, config.hidden_dim_unpadded
    for hidden in dict.fromkeys((given, round_up(given, HIDDEN_TILE))):
        if not builder.builds(Plan(reason, 1, _TRIAL_WIDTH, hidden)):
            continue
        weights = misfit.read_weights(layer)
        if hidden % weights.group and hidden % HIDDEN_TILE:
            continue  # vLLM may build it on finer groups, but then cannot load a partial one
        for tile in (TILE, 2 * TILE):
            width = _clear_of_one_group(layer, aligned_width(logical, ranks, weights.group, tile))
            plan = Plan(reason, weights.group, width, hidden)
            if builder.builds(plan) and not misfit.missed_tile(layer, weights):
                return plan
    return None


def plan_for_speed(builder: Builder) -> Plan | None:
    shard = builder.config.intermediate_size_per_partition
    plan = _plan(builder, f"{ALIGN}=fast, and {shard} columns would run on a slower kernel")
    layer = builder.layer
    if plan and not (
        misfit.is_on_slow_path(layer)
        or _has_own_loader(layer)
        or orders_activations(layer.quant_method)
    ):
        return plan if pays_for_speed(shard, plan.width) else None
    return None


def _takes_own_widths() -> bool:
    """Saved tensors must be loaded into layers like those that they were saved from."""
    asked = Settings.from_env().widths
    if asked is Widths.AUTO and copies_saved_tensors():
        return any(each.own_width for each in saved_shards.read_record().values())
    return asked is not Widths.EQUAL


def _aligned_so_far() -> int:
    from vllm.config import get_current_vllm_config

    built = get_current_vllm_config().compilation_config.static_forward_context.values()
    layers = (each for each in built if hasattr(each, "routed_experts"))
    return sum(state_of(each.moe_config).resharded_by == ID for each in layers)


def _narrowest(builder: Builder, plan: Plan, seat: int, kernel: str) -> Plan:
    """The fullest seat's width, unless the same kernel takes a smaller one in this seat."""
    layer, config = builder.layer, builder.config
    logical, ranks = logical_intermediate(config), config.tp_size
    for tile in (TILE, 2 * TILE):
        width = _clear_of_one_group(layer, aligned_width(logical, ranks, plan.group, tile, seat))
        narrow = plan._replace(width=width, seat=seat)
        if width >= plan.width:
            break
        same = builder.builds(narrow) and kernel_of(layer) == kernel
        if same and not misfit.missed_tile(layer, misfit.read_weights(layer)):
            return narrow
        builder.builds(plan)  # a refused trial leaves no layer to read
    return plan._replace(seat=seat)


def with_own_width(builder: Builder, plan: Plan) -> Plan:
    """Only as wide as this rank's share, with the fuller ranks changing from layer to layer.

    That is for Marlin and Triton. Other libraries tune their kernels across the ranks, and may
    take all of them to have the same shapes.
    """
    config, kernel = builder.config, kernel_of(builder.layer)
    logical, ranks = logical_intermediate(config), config.tp_size
    if kernel not in _ANY_WIDTH or not _takes_own_widths():
        return plan
    if _narrowest(builder, plan, ranks - 1, kernel).width == plan.width:
        return plan
    seat = seat_of(config.tp_rank, _aligned_so_far(), logical, ranks, plan.group)
    return _narrowest(builder, plan, seat, kernel)


def planned(builder: Builder, reason: str) -> tuple[Plan | None, str]:
    """A plan, and what stands in its way."""
    plan = _plan(builder, reason)
    if plan is None:
        return None, "vLLM builds this layer at no aligned size"
    if _has_own_loader(builder.layer):
        return plan, "the model slices its experts itself"
    return plan, "its weights have activation ordering" * orders_activations(
        builder.layer.quant_method
    )
