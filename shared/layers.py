"""Reads the padding model off vLLM's layers."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from moepad.shared.fix import Function, Patch
from moepad.shared.formats import (
    QUANTISED_AT_LOAD,
    Encoding,
    Kind,
    by_class,
    is_a,
    read_encoding,
    weight_and_scale,
)
from moepad.shared.padding import Extent, Padding, Sharding, shard
from moepad.shared.protocols import MoEConfig, RoutedExperts
from moepad.shared.state import Share, remember, state_of

if TYPE_CHECKING:
    from torch import Tensor

FUSED_MOE = "vllm.model_executor.layers.fused_moe"
WORKER = "vllm.v1.worker.gpu_worker"


def is_routed(module: object) -> bool:
    """Whether it is vLLM's routed experts. Either of two names will do, so that a release may
    change one."""
    return hasattr(module, "_load_w2") or is_a(type(module), "RoutedExperts")


def routed_layers(model: Any) -> Iterator[RoutedExperts]:
    return (module for module in model.modules() if is_routed(module))


def kinds_of_layers(model: Any) -> list[Any]:
    """One of the model's routed layers for each kind: a model's many are mostly alike. Every build
    comes here, so it relies on none of vLLM's names."""
    kinds: dict[object, Any] = {}
    for layer in routed_layers(model):
        config, method = getattr(layer, "moe_config", None), getattr(layer, "quant_method", None)
        tensors = tuple((each.shape, each.dtype) for each in layer.parameters(recurse=False))
        more = (getattr(config, "activation", None), getattr(method, "experts_cls", None))
        kinds.setdefault((type(layer), type(method), *more, tensors), layer)
    return list(kinds.values())


def is_gpt_oss(config: MoEConfig) -> bool:
    """gpt-oss has a loader of its own, and its gate and up rows alternate."""
    return bool(config.activation.name == "SWIGLUOAI" and config.has_bias)


def logical_intermediate(config: MoEConfig) -> int:
    if share := state_of(config).share:
        return share.logical
    # Not `intermediate_size`, which some models enlarge themselves.
    unpadded = config.intermediate_size_per_partition_unpadded * config.tp_size
    return state_of(config).checkpoint_size or unpadded


def logical_experts(config: MoEConfig) -> int:
    """The checkpoint's number of experts, without the spares of `pad-experts`."""
    return config.num_experts - state_of(config).spare_experts


def has_mxfp4_checkpoint(layer: RoutedExperts) -> bool:
    method = getattr(layer.quant_method, "old_quant_method", layer.quant_method)
    name = layer.quant_config and layer.quant_config.get_name()
    return name == "gpt_oss_mxfp4" or (
        name == "quark" and getattr(method, "weight_dtype", None) == "mxfp4"
    )


def backend_of(layer: RoutedExperts) -> str:
    """Empty for a method that has one kernel, and so names no backend."""
    values = (value for value in vars(layer.quant_method).values() if isinstance(value, Enum))
    return next((each.name for each in values if type(each).__name__.endswith("Backend")), "")


def method_of(linear: Any) -> object:
    return getattr(linear, "scheme", None) or linear.quant_method


def matrix_tensors(layer: RoutedExperts, stem: str) -> dict[str, "Tensor"]:
    """Those of `w13` or `w2`, by the end of their names."""
    parts = ((*name.partition("_"), t) for name, t in layer.named_parameters(recurse=False))
    return {end: tensor for start, _, end, tensor in parts if start == stem}


def loaded_sizes(layer: RoutedExperts) -> tuple[object, int, int]:
    """The method whose tensors take the checkpoint, and their hidden size and width."""
    config = layer.moe_config
    if source := getattr(layer.quant_method, "requantization_source", None):
        return source, config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded
    return layer.quant_method, config.hidden_dim, config.intermediate_size_per_partition


def encoding_of(layer: RoutedExperts) -> Encoding:
    """The checkpoint's. The layer must not have been converted for its kernel yet."""
    (method, hidden, width), tensors = loaded_sizes(layer), matrix_tensors(layer, "w13")
    rows = len(weight_and_scale(tensors)[0]) * width * (1 + layer.moe_config.is_act_and_mul)
    built = read_encoding(tensors, method, rows, hidden)
    return replace(built, group=built.group * state_of(layer.moe_config).finer)


def kind_of(layer: RoutedExperts) -> Kind:
    """What the kernel gets, which differs from the checkpoint's where vLLM quantises at load."""
    return by_class(QUANTISED_AT_LOAD, type(layer.quant_method)) or encoding_of(layer).kind


def live_columns(config: MoEConfig, layer: RoutedExperts | None = None) -> range:
    """The checkpoint's intermediate columns that this rank holds.

    gpt-oss is sharded block-wise from an MXFP4 checkpoint, and evenly from any other. Only the
    `layer` can tell which it has; without one, MXFP4 is assumed.
    """
    if share := state_of(config).share:
        return share.columns
    blockwise = is_gpt_oss(config) and (layer is None or has_mxfp4_checkpoint(layer))
    sharding = Sharding.BLOCKWISE if blockwise else Sharding.EVEN
    return shard(logical_intermediate(config), config.tp_size, config.tp_rank, sharding)


def hidden_extent(config: MoEConfig) -> Extent:
    hidden = config.hidden_dim_unpadded
    return Extent(hidden, hidden, config.hidden_dim)


def layer_padding(config: MoEConfig, layer: RoutedExperts | None = None) -> Padding:
    return Padding(
        hidden_extent(config),
        Extent(
            logical_intermediate(config),
            len(live_columns(config, layer)),
            config.intermediate_size_per_partition,
        ),
    )


def engine_setting(path: str, default: Any = None) -> Any:
    """An attribute of the current VllmConfig, such as `load_config.load_format`."""
    from vllm.config import get_current_vllm_config_or_none

    with suppress(AttributeError):
        return attrgetter(path)(get_current_vllm_config_or_none())
    return default


def load_format() -> str:
    return str(engine_setting("load_config.load_format", ""))


def is_dummy_load() -> bool:
    return load_format() == "dummy"


@cache
def _streams_by_size(experts: Any) -> bool:
    """Where its slicer is given no size, it cuts as the loader of a whole checkpoint does."""
    return "size" in inspect.signature(experts._narrow_for_rank).parameters


def _track_streamed_experts(original: Function) -> Function:
    def weight_loader(layer: RoutedExperts, shard_id: object, *args: Any, **kwargs: Any) -> Any:
        # A fix that needs the columns will miss the same field, and say so.
        with suppress(AttributeError):
            config, share = layer.moe_config, None
            if shard_id in ("gpt_oss_w13", "gpt_oss_w2") and _streams_by_size(type(layer)):
                step, logical = config.intermediate_size_per_partition, logical_intermediate(config)
                share = Share(logical, range(logical)[config.tp_rank * step :][:step])
            remember(config, state_of(config)._replace(share=share))
        return original(layer, shard_id, *args, **kwargs)

    return weight_loader


# Older releases shard gpt-oss weights that arrive one expert at a time by the allocated size, not
# block-wise. Every fix that asks for `live_columns` includes this patch.
TRACK_STREAMED_EXPERTS = Patch(
    "vllm.model_executor.models.gpt_oss",
    "GptOssRoutedExperts.weight_loader",
    _track_streamed_experts,
    ("self", "shard_id"),
    optional=True,
)
