"""Reads the padding model off vLLM's FusedMoEConfig."""

from contextlib import suppress
from typing import Any

from moepad.shared.fix import Function, Patch
from moepad.shared.padding import Extent, Padding, Sharding, shard

FUSED_MOE = "vllm.model_executor.layers.fused_moe"

_OVERRIDE = "_moepad_columns"


def is_gpt_oss(moe_config: Any) -> bool:
    """gpt-oss has a loader of its own, and its gate and up rows alternate."""
    return bool(moe_config.activation.name == "SWIGLUOAI" and moe_config.has_bias)


def logical_intermediate(moe_config: Any) -> int:
    # Not `intermediate_size`, which some models enlarge themselves.
    size: int = moe_config.intermediate_size_per_partition_unpadded * moe_config.tp_size
    return vars(moe_config)[_OVERRIDE][0] if _OVERRIDE in vars(moe_config) else size


def live_columns(moe_config: Any) -> range:
    """The checkpoint's intermediate columns that this rank holds."""
    if _OVERRIDE in vars(moe_config):
        columns: range = vars(moe_config)[_OVERRIDE][1]
        return columns
    sharding = Sharding.BLOCKWISE if is_gpt_oss(moe_config) else Sharding.EVEN
    return shard(logical_intermediate(moe_config), moe_config.tp_size, moe_config.tp_rank, sharding)


def set_live_columns(moe_config: Any, columns: range) -> None:
    setattr(moe_config, _OVERRIDE, (logical_intermediate(moe_config), columns))


def loaded_config(layer: Any) -> Any:
    """The config of a RoutedExperts, told what only the layer knows.

    gpt-oss is sharded block-wise only from an MXFP4 checkpoint, and evenly from any other.
    """
    config = layer.moe_config
    if is_gpt_oss(config) and _OVERRIDE not in vars(config):
        method = getattr(layer.quant_method, "old_quant_method", layer.quant_method)
        name = layer.quant_config and layer.quant_config.get_name()
        quark = name == "quark" and getattr(method, "weight_dtype", None) == "mxfp4"
        if name != "gpt_oss_mxfp4" and not quark:
            even = shard(logical_intermediate(config), config.tp_size, config.tp_rank)
            set_live_columns(config, even)
    return config


def hidden_extent(moe_config: Any) -> Extent:
    hidden = moe_config.hidden_dim_unpadded
    return Extent(hidden, hidden, moe_config.hidden_dim)


def layer_padding(moe_config: Any) -> Padding:
    return Padding(
        hidden_extent(moe_config),
        Extent(
            logical_intermediate(moe_config),
            len(live_columns(moe_config)),
            moe_config.intermediate_size_per_partition,
        ),
    )


def is_dummy_load() -> bool:
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    return config is not None and config.load_config.load_format == "dummy"


def _track_streamed_experts(original: Function) -> Function:
    def weight_loader(
        layer: Any, param: Any, loaded_weight: Any, weight_name: str, shard_id: Any,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        # A fix that needs the columns will miss the same field, and say so.
        with suppress(AttributeError):
            config = layer.moe_config
            vars(config).pop(_OVERRIDE, None)
            if shard_id in ("gpt_oss_w13", "gpt_oss_w2"):
                step, logical = config.intermediate_size_per_partition, logical_intermediate(config)
                set_live_columns(config, range(logical)[config.tp_rank * step :][:step])
        return original(layer, param, loaded_weight, weight_name, shard_id, *args, **kwargs)

    return weight_loader


# gpt-oss weights that arrive one expert at a time are sharded by the allocated size, not
# block-wise. Every fix that asks for `live_columns` includes this patch.
TRACK_STREAMED_EXPERTS = Patch(
    "vllm.model_executor.models.gpt_oss",
    "GptOssRoutedExperts.weight_loader",
    _track_streamed_experts,
    ("self", "param", "loaded_weight", "weight_name", "shard_id"),
    optional=True,
)
