"""Reads the padding model off vLLM's layers."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from moepad.shared.fix import Function, Patch
from moepad.shared.padding import Extent, Padding, Sharding, shard
from moepad.shared.protocols import MoEConfig, RoutedExperts
from moepad.shared.state import Share, remember, state_of

FUSED_MOE = "vllm.model_executor.layers.fused_moe"


def routed_layers(model: Any) -> Iterator[RoutedExperts]:
    return (module for module in model.modules() if hasattr(module, "_load_w2"))


def is_gpt_oss(config: MoEConfig) -> bool:
    """gpt-oss has a loader of its own, and its gate and up rows alternate."""
    return bool(config.activation.name == "SWIGLUOAI" and config.has_bias)


def logical_intermediate(config: MoEConfig) -> int:
    if share := state_of(config).share:
        return share.logical
    # Not `intermediate_size`, which some models enlarge themselves.
    unpadded = config.intermediate_size_per_partition_unpadded * config.tp_size
    return state_of(config).checkpoint_size or unpadded


def has_mxfp4_checkpoint(layer: RoutedExperts) -> bool:
    method = getattr(layer.quant_method, "old_quant_method", layer.quant_method)
    name = layer.quant_config and layer.quant_config.get_name()
    return name == "gpt_oss_mxfp4" or (
        name == "quark" and getattr(method, "weight_dtype", None) == "mxfp4"
    )


def kernel_of(layer: RoutedExperts) -> str:
    """Its class's name. Some methods have no kernel class, and then it is theirs."""
    method = layer.quant_method
    names = [
        kind.__name__ for kind in (getattr(method, "experts_cls", None) or type(method)).__mro__
    ]
    return "AiterExperts" if "AiterExperts" in names else names[0]  # it has one for each format


def orders_activations(method: object) -> bool:
    """Then a group's columns lie all over the matrix, and no cut keeps them together."""
    holders = (getattr(method, name, None) for name in ("scheme", "weight_quant", "quant_config"))
    return any(
        getattr(holder, "actorder", None) == "group" or getattr(holder, "desc_act", False)
        for holder in (*holders, method)
    )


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


def load_format() -> str:
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    return "" if config is None else str(config.load_config.load_format)


def is_dummy_load() -> bool:
    return load_format() == "dummy"


def copies_saved_tensors() -> bool:
    """Whether the loader copies each rank's tensors whole, as some engine once held them."""
    return any(word in load_format() for word in ("sharded", "tensorizer"))


def model_type() -> str:
    from vllm.config import get_current_vllm_config_or_none

    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    return str(getattr(getattr(model, "hf_config", None), "model_type", ""))


def discards_language_model() -> bool:
    """`--mm-encoder-only` builds it, and drops it before any weight is loaded."""
    from vllm.config import get_current_vllm_config_or_none

    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    return bool(getattr(getattr(model, "multimodal_config", None), "mm_encoder_only", False))


def _track_widened_experts(original: Function) -> Function:
    def post_init(config: MoEConfig, *args: Any, **kwargs: Any) -> None:
        from vllm.config import get_current_vllm_config_or_none

        with suppress(AttributeError, TypeError):  # no model, or one without these fields
            engine = get_current_vllm_config_or_none()
            text, tp = (
                engine.model_config.hf_text_config,
                engine.parallel_config.tensor_parallel_size,
            )
            floor = getattr(text, "min_moe_intermediate_per_partition", 256)
            size = text.moe_intermediate_size
            if text.model_type.startswith("kimi") and size < config.intermediate_size == floor * tp:
                remember(config, state_of(config)._replace(checkpoint_size=size))
        original(config, *args, **kwargs)

    return post_init


# Kimi-K3 asks for at least 256 columns a TP rank. Through 0.34 it tells the layer its true size
# only once that is built, and then forgets DP.
TRACK_WIDENED_EXPERTS = Patch(
    f"{FUSED_MOE}.config", "FusedMoEConfig.__post_init__", _track_widened_experts
)


def _track_streamed_experts(original: Function) -> Function:
    def weight_loader(
        layer: RoutedExperts, param: object, loaded_weight: object, weight_name: str,
        shard_id: object, *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        # A fix that needs the columns will miss the same field, and say so.
        with suppress(AttributeError):
            config, share = layer.moe_config, None
            if shard_id in ("gpt_oss_w13", "gpt_oss_w2"):
                step, logical = config.intermediate_size_per_partition, logical_intermediate(config)
                share = Share(logical, range(logical)[config.tp_rank * step :][:step])
            remember(config, state_of(config)._replace(share=share))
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
