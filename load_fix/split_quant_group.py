"""split-quant-group: shard FP4 experts on group boundaries, or refuse the layout at once."""

from typing import Any

from moepad.load_fix import arrival, saved_shards
from moepad.load_fix.lora_columns import lora_patches
from moepad.load_fix.own_columns import LAYER, LOADERS
from moepad.shared import fix_log
from moepad.shared.alignment import working_ranks
from moepad.shared.fix import Fix, Function, Patch
from moepad.shared.layers import (
    TRACK_WIDENED_EXPERTS,
    is_gpt_oss,
    logical_intermediate,
)
from moepad.shared.padding import (
    MXFP4_GROUP,
    NVFP4_GROUP,
    Sharding,
    fits_whole_groups,
    shard,
    splits_group,
)
from moepad.shared.protocols import RoutedExperts
from moepad.shared.settings import DISABLE
from moepad.shared.signs import IN_MOE, Sign
from moepad.shared.state import Share, remember, state_of

_ID = "split-quant-group"


def _fp4_group(layer: RoutedExperts) -> int | None:
    """The group size, if the layer is to load FP4 weights with their scales."""
    hidden = layer.moe_config.hidden_dim
    weight = getattr(layer, "w13_weight_packed", getattr(layer, "w13_weight", None))
    scale = getattr(layer, "w13_weight_scale", None)
    if weight is None or scale is None or scale.shape[:-1] != weight.shape[:-1]:
        return None
    if weight.element_size() != 1 or scale.element_size() != 1 or weight.shape[-1] != hidden // 2:
        return None
    return next((g for g in (MXFP4_GROUP, NVFP4_GROUP) if scale.shape[-1] == hidden // g), None)


def _stock_splits(layer: RoutedExperts, logical: int, group: int) -> bool:
    """Whether vLLM's loader starts rank 1 inside a group.

    The loader is given a row in which each column holds its own number, so the first value that it
    copies says where rank 1 starts.
    """
    import torch

    taken = torch.zeros(1, logical, device="cpu")
    layer._load_w2(taken, 1, torch.arange(logical, device="cpu")[None].float(), 1)
    return int(taken[0, 0]) % group != 0


def _refusal(layer: RoutedExperts, logical: int, group: int) -> str:
    config = layer.moe_config
    sizes = working_ranks(logical, group)
    return (
        f"moepad: {_ID}: {layer.layer_name} has an intermediate size of {logical}, and "
        f"{config.tp_size} shards of {logical // config.tp_size} are no whole number of "
        f"quantisation groups of {group}; the {config.intermediate_size_per_partition} columns "
        "allocated cannot hold whole groups. vLLM would load weights against the wrong scales, or "
        "crash after loading. Add --enable-expert-parallel, or make TP x DP x PCP one of "
        f"{', '.join(map(str, sizes))}. ({DISABLE}={_ID} turns this check off.)"
    )


def _group_to_keep_whole(layer: RoutedExperts) -> int | None:
    """The group size, if the layer is to be resharded. Refuses a layout with no room for that."""
    from vllm.model_executor.layers.fused_moe import routed_experts

    config, group = layer.moe_config, _fp4_group(layer)
    if group is None or is_gpt_oss(config) or getattr(config, "tp_shard_with_padding", False):
        return None
    if state_of(config).share:  # `align-shards` has dealt the columns, or is about to
        return None
    logical = logical_intermediate(config)
    if not splits_group(logical, config.tp_size, group) or not _stock_splits(layer, logical, group):
        return None
    if type(layer).weight_loader is not routed_experts.RoutedExperts.weight_loader:
        fix_log.unrecognised(
            _ID,
            f"{config.tp_size} equal shards of {logical} would split groups of {group}, and "
            f"{type(layer).__name__} has a loader of its own",
        )
        return None
    if fits_whole_groups(logical, config.tp_size, group, config.intermediate_size_per_partition):
        return group
    if fix_log.is_installed("align-shards"):  # it makes the room, or refuses
        return None
    arrival.refuse(layer, _refusal(layer, logical, group))
    return None


def _reshard(layer: RoutedExperts, group: int) -> None:
    config = layer.moe_config
    logical, allocated = logical_intermediate(config), config.intermediate_size_per_partition
    columns = shard(logical, config.tp_size, config.tp_rank, Sharding.BALANCED, group)
    remember(config, state_of(config)._replace(share=Share(logical, columns), resharded_by=_ID))
    # Kernels that are told the unpadded size would skip the rest of the last group.
    config.intermediate_size_per_partition_unpadded = len(columns)
    effect = (
        f"{logical} columns over {config.tp_size} ranks would split groups of {group}, so this "
        f"rank holds columns {columns.start} to {columns.stop} in its {allocated}"
    )
    arrival.Arrival(layer, group, effect).watch(layer)


def _wrap_init(original: Function) -> Function:
    def init(layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        if group := fix_log.decide(_ID, _group_to_keep_whole, layer):
            _reshard(layer, group)

    return init


FIX = Fix(
    id=_ID,
    symptom="MXFP4 or NVFP4 experts give wrong output with no error, or crash after loading, when "
    "a rank's shard is no whole number of quantisation groups",
    upstream="https://github.com/vllm-project/vllm/issues/49949",
    retirement="vLLM shards FP4 experts on group boundaries, or refuses such a layout itself",
    signs=(
        Sign("is not divisible by b_scales.size(1)", after=IN_MOE),
        Sign("is not divisible by block_size=16", after=IN_MOE),
        Sign("to view Byte as Int", after=IN_MOE),
        Sign("RefusedError: moepad: split-quant-group: "),
    ),
    patches=(
        *LOADERS,
        *saved_shards.PATCHES,
        TRACK_WIDENED_EXPERTS,
        Patch(LAYER, "RoutedExperts.__init__", _wrap_init),
        *lora_patches(_ID, lambda config: state_of(config).resharded_by == _ID),
    ),
)
