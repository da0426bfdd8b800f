"""For the models that slice a rank's experts out of one tensor of all experts by themselves.

They get a tensor of equal shares, in which only this rank's is written.
"""

import copy
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from moepad.load_fix.pad_experts.held import held_experts, in_words
from moepad.load_fix.reshard.widen import widened
from moepad.shared import fix_log
from moepad.shared.expert_shares import PAD_EXPERTS
from moepad.shared.fix import Function, Patch
from moepad.shared.layers import logical_experts, routed_layers
from moepad.shared.state import Axis, state_of

if TYPE_CHECKING:
    from torch import Tensor

Weights = Iterable[tuple[str, "Tensor"]]
_MODELS = "vllm.model_executor.models"
_OF_ONE_EXPERT = re.compile(r"experts\.\d+\.")


def _axis(layers: list[Any]) -> Axis:
    axes = {
        Axis(
            logical_experts(layer.moe_config),
            held_experts(layer),
            layer.moe_config.num_local_experts,
            layer.moe_config.ep_size,
            layer.moe_config.ep_rank,
        )
        for layer in layers
    }
    if len(axes) > 1:
        raise fix_log.RefusedError(
            f"moepad: {PAD_EXPERTS}: this model's layers run on kernels that need different shares "
            "of the experts, and its loader gives every layer the same. Name one --moe-backend."
        )
    return axes.pop()


def _in_equal_shares(weights: Weights, axis: Axis) -> Iterator[tuple[str, "Tensor"]]:
    for name, tensor in weights:
        of_all = ".experts." in name and not _OF_ONE_EXPERT.search(name)
        if of_all and tensor.shape[:1] == (axis.logical,):
            tensor = widened(tensor, {0: axis}, (1,), every_shard=False)
        yield name, tensor


def _uneven_layers(model: Any) -> list[Any]:
    layers = routed_layers(model)
    return [each for each in layers if logical_experts(each.moe_config) % each.moe_config.ep_size]


def _wrap_gpt_oss(original: Function) -> Function:
    """It divides its config's number of experts by the ranks, and rounds down."""

    def load_weights(model: Any, weights: Weights, *args: Any, **kwargs: Any) -> Any:
        if not (layers := fix_log.decide(PAD_EXPERTS, _uneven_layers, model)):
            return original(model, weights, *args, **kwargs)
        axis, config = _axis(layers), model.config
        model.config = copy.copy(config)
        model.config.num_local_experts = axis.width * axis.ranks
        try:
            loaded = original(model, _in_equal_shares(weights, axis), *args, **kwargs)
        finally:
            model.config = config
        effect = (
            f"gpt-oss's loader, which takes the shares to be equal, loads {in_words(axis.columns)}"
        )
        for layer in layers:
            fix_log.took_effect(PAD_EXPERTS, id(layer.moe_config), effect)
        return loaded

    return load_weights


def _wrap_llama_4(original: Function) -> Function:
    """It goes by the layer's map, and so asks for the spares too."""

    def load_weights(model: Any, weights: Weights, *args: Any, **kwargs: Any) -> Any:
        layers = list(routed_layers(model))
        if any(state_of(each.moe_config).spare_experts for each in layers):
            weights = _in_equal_shares(weights, _axis(layers))
        return original(model, weights, *args, **kwargs)

    return load_weights


PATCHES = (
    Patch(f"{_MODELS}.gpt_oss", "GptOssModel.load_weights", _wrap_gpt_oss, ("self", "weights")),
    Patch(f"{_MODELS}.llama4", "Llama4Model.load_weights", _wrap_llama_4, ("self", "weights")),
)
