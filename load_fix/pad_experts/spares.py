"""Loads each spare expert as a copy of the last real one, through vLLM's own loader.

No token reaches a spare, but it cannot stay empty: vLLM takes the largest of a rank's activation
scales, and a layerwise reload waits until every entry of a layer has been written.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from moepad.load_fix.pad_experts.held import held_experts
from moepad.load_fix.reshard.widen import loaders_of, wrap_loader, wrap_loaders
from moepad.shared.fix import Function, Patch
from moepad.shared.layers import engine_setting, logical_experts
from moepad.shared.state import state_of


def _holds_every_expert(given: dict[str, Any]) -> bool:
    """vLLM's own test for a tensor that fills the whole parameter, whatever expert is named."""
    return bool(given["loaded_weight"].ndim == 3 and given["shard_id"] in ("w1", "w2", "w3"))


def _also_into(spares: range, loader: Function) -> Function:
    signature = inspect.signature(loader)

    def load(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        success = loader(*args, **kwargs)
        if call.arguments["expert_id"] == spares.start - 1 and not _holds_every_expert(
            call.arguments
        ):
            for spare in spares:  # the loader passes over those of other ranks
                call.arguments["expert_id"] = spare
                success = loader(*call.args, **call.kwargs) or success
        return success

    return load


def fill_on_load(layer: Any, spares: range) -> None:
    wrap = functools.partial(_also_into, spares)
    wrap_loaders(layer, dict.fromkeys(loaders_of(layer), wrap))
    layer.weight_loader = wrap_loader(layer.weight_loader, layer, wrap)  # some models call this


def _wanted_experts() -> Iterator[int]:
    for runner in engine_setting("compilation_config.static_forward_context", {}).values():
        layer = getattr(runner, "routed_experts", None)
        if layer is not None and state_of(layer.moe_config).spare_experts:
            yield from held_experts(layer)
            yield logical_experts(layer.moe_config) - 1


def _wrap_filter(original: Function) -> Function:
    """--enable-ep-weight-filter reads only the experts that vLLM's own shares give a rank."""

    def compute_local_expert_ids(*args: Any, **kwargs: Any) -> Any:
        ids = original(*args, **kwargs)
        return None if ids is None else ids.union(_wanted_experts())

    return compute_local_expert_ids


PATCHES = (
    Patch(
        "vllm.model_executor.model_loader.ep_weight_filter",
        "compute_local_expert_ids",
        _wrap_filter,
        optional=True,
    ),
)
