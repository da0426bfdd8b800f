"""Sends a layer's small batches to the decode kernels, and all others to vLLM's kernel."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from moepad.load_fix.decode import launch
from moepad.load_fix.decode.layers import NotCoveredError, matrices_of
from moepad.load_fix.decode.ways import Way


def vllms_own(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward_modular(layer, *args, **kwargs)


def attach(layer: Any, ways: Mapping[int, Way | None]) -> None:
    """A batch takes the way of the next size in `ways`. None is vLLM's kernel."""
    by_tokens = {
        tokens: ways[min(size for size in ways if size >= tokens)]
        for tokens in range(1, max(ways) + 1)
    }

    def forward_modular(
        x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if way := by_tokens.get(len(x)):
            try:  # each time, since a reload may replace the tensors and the kernel
                return launch.run(matrices_of(layer), way, x, topk_weights, topk_ids)
            except NotCoveredError:
                pass
        return vllms_own(layer, x, topk_weights, topk_ids, *args, **kwargs)

    layer.forward_modular = forward_modular


def detach(layer: Any) -> None:
    vars(layer).pop("forward_modular", None)
