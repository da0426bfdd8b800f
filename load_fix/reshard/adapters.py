"""Widens a LoRA adapter for a padded linear layer, as the layer's own weights were widened.

vLLM then slices it by the padded sizes, as it would an adapter for a wider checkpoint. This runs
when an adapter is activated, and not per call.
"""

import functools
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from moepad.load_fix.reshard.linears import is_row_parallel
from moepad.load_fix.reshard.widen import widened
from moepad.shared.fix import Function, Patch
from moepad.shared.state import Axis, state_of

if TYPE_CHECKING:
    from torch import Tensor


def _covered(size: int, axes: Sequence[Axis]) -> Sequence[Axis]:
    """The first of the layer's matrices, as many as make up so many rows of the checkpoint."""
    ends = list(accumulate(axis.logical for axis in axes))
    if size not in ends:
        raise ValueError(f"it has {size} rows or columns, where the checkpoint has {ends[-1]}")
    return axes[: ends.index(size) + 1]


def _widened(matrix: "Tensor", dim: int, axes: Sequence[Axis]) -> "Tensor":
    import torch

    parts = matrix.split([axis.logical for axis in axes], dim)
    pairs = zip(parts, axes, strict=True)
    return torch.cat([widened(part, {dim: axis}, (1,)) for part, axis in pairs], dim)


def _each_widened(matrices: Sequence[Any], dim: int, axes: Sequence[Axis]) -> Iterator[Any]:
    """One matrix may cover several of the layer's, as Qwen3.5's `in_proj_qkv` does."""
    one_each = len(matrices) == len(axes)
    for matrix in matrices:
        if matrix is None:
            own = axes[:1] if one_each else axes
        else:
            own = _covered(matrix.shape[dim], axes[:1] if one_each else axes)
        yield None if matrix is None else _widened(matrix, dim, own)
        axes = axes[len(own) :]


def _set_lora(
    layer: Any, original: Function, index: int, lora_a: Any, lora_b: Any, *args: Any, **kwargs: Any
) -> Any:
    linear = layer.base_layer
    state, by_row = state_of(linear), is_row_parallel(linear)
    cut = lora_a if by_row else lora_b
    matrices = cut if isinstance(cut, list) else [cut]
    # The adapters of vLLM's warm-up are all zeros, and have one rank's padded sizes.
    if not any(matrix is not None and matrix.any() for matrix in matrices):
        return layer.reset_lora(index)
    try:
        wider = list(_each_widened(matrices, 1 if by_row else 0, state.axes))
    except ValueError as error:
        raise ValueError(
            f"moepad: {state.resharded_by}: the adapter does not fit {linear.prefix}: {error}"
        ) from None
    cut = wider if isinstance(cut, list) else wider[0]
    return original(index, *((cut, lora_b) if by_row else (lora_a, cut)), *args, **kwargs)


def _wrap_init(original: Function) -> Function:
    def init(layer: Any, base_layer: Any, *args: Any, **kwargs: Any) -> None:
        original(layer, base_layer, *args, **kwargs)
        if state_of(base_layer).axes:  # on the instance, so that it precedes every subclass's own
            layer.set_lora = functools.partial(_set_lora, layer, layer.set_lora)

    return init


_LINEAR = "vllm.lora.layers.base_linear"
PATCHES = (
    Patch(_LINEAR, "BaseLinearLayerWithLoRA.__init__", _wrap_init, ("self", "base_layer")),
    Patch(_LINEAR, "BaseLinearLayerWithLoRA.set_lora", None, ("index", "lora_a", "lora_b")),
)
