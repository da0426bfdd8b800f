"""Turns a checkpoint's tensor into the one that a widened checkpoint would hold.

No step here may be a `copy_`: a layerwise reload counts those, and a sparse update replaces them.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from fractions import Fraction
from types import MethodType
from typing import TYPE_CHECKING, Any

from moepad.load_fix.lora_columns import padded
from moepad.shared.fix import Function
from moepad.shared.state import Axis

if TYPE_CHECKING:
    from torch import Tensor

REFUSALS = (ValueError, AssertionError, NotImplementedError)
"""How vLLM turns a size down. Anything else, such as running out of memory, is not about that."""


def refusal_in_brief(error: Exception) -> str:
    """What vLLM said, to quote inside a sentence of ours. Empty for a bare assertion."""
    return " ".join(str(error).split())[:160].rstrip(".")


def widened(
    tensor: "Tensor",
    axes: Mapping[int, Axis],
    steps: Collection[int | Fraction],
    every_shard: bool = True,
) -> "Tensor":
    """Equal shards of each axis's width. An entry stands for one of `steps` columns: it is a
    weight, a packed word or a group's scale. A zero scale makes any code a zero weight.

    Every shard holds this rank's columns or, to spare the copies, only its own is written.
    """
    import torch

    # As integers, since `pad` and `cat` lack the 8-bit and 4-bit floats.
    bits = (torch.uint8, torch.int16, torch.int32, torch.int64)
    result = tensor.view(bits[tensor.element_size().bit_length() - 1])
    shards = []
    for dim, axis in axes.items():
        size = tensor.shape[dim]
        step = next((step for step in steps if -(-axis.logical // step) == size), None)
        if step is None and size == 1:  # one scale for the whole row
            continue
        if step is None or (axis.columns and axis.columns.start % step):
            raise ValueError(f"its shape is {tuple(tensor.shape)}, for {axis.logical} columns")
        result = result.narrow(dim, axis.columns.start // step, -(-len(axis.columns) // step))
        if (width := -(-axis.width // step)) != result.shape[dim]:
            result = padded(result, dim, width)
        shards += [(dim, axis, width)] if axis.ranks > 1 else []
    for dim, axis, width in shards:
        if every_shard:
            result = torch.cat([result] * axis.ranks, dim)
        else:
            shape = (*result.shape[:dim], axis.ranks * width, *result.shape[dim + 1 :])
            own, result = result, result.new_empty(shape)
            torch.cat([own], dim, out=result.narrow(dim, axis.rank * width, width))
    return result.view(tensor.dtype)


_widened_already = ContextVar("widened", default=False)
"""vLLM's loader calls itself for a fused shared expert that it quantises."""
Before = Callable[[dict[str, Any]], "Tensor | None"]
"""From a loader's arguments, by name, to the tensor that it is to get. None skips the call."""
Wrap = Callable[[Function], Function]


def wrap_loader(loader: Function, layer: object, wrap: Wrap) -> Function:
    """A method of `layer` stays one, or vLLM's record for reloads would keep the layer alive."""
    function = getattr(loader, "__func__", loader) if is_method_of(layer, loader) else loader
    wrapper = functools.wraps(function)(wrap(function))
    return wrapper if function is loader else MethodType(wrapper, layer)


def preceded(loader: Function, layer: object, before: Before) -> Function:
    return wrap_loader(loader, layer, functools.partial(_after, before))


def _after(before: Before, function: Function) -> Function:
    signature = inspect.signature(function)

    def load(*args: Any, **kwargs: Any) -> Any:
        if _widened_already.get():
            return function(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        if (tensor := before(call.arguments)) is None:
            return True
        call.arguments["loaded_weight"] = tensor
        token = _widened_already.set(True)
        try:
            return function(*call.args, **call.kwargs)
        finally:
            _widened_already.reset(token)

    return load


def is_method_of(layer: object, loader: Function) -> bool:
    return getattr(loader, "__self__", None) is layer


def loader_of(parameter: Any) -> Function | None:
    """The parameter's loader, without the wrapper that holds tensors back to quantise them."""
    from vllm.model_executor.model_loader.reload.layerwise import _get_original_loader

    loader = getattr(parameter, "weight_loader", None)
    return _get_original_loader(parameter) if hasattr(loader, "__name__") else loader


def is_held_back(parameter: Any) -> bool:
    """Whether vLLM keeps its tensors until the layer is complete, to reload or to quantise it."""
    return loader_of(parameter) is not getattr(parameter, "weight_loader", None)


def loaders_of(layer: Any) -> dict[str, Function]:
    """Those of the experts' matrices, by parameter."""
    return {
        name: loader
        for name, parameter in layer.named_parameters(recurse=False)
        if (loader := loader_of(parameter))
        if name.startswith(("w13_", "w2_")) or is_method_of(layer, loader)  # not a router's bias
    }


def precede_each(layer: Any, befores: Mapping[str, Before]) -> None:
    wrap_loaders(layer, {name: functools.partial(_after, each) for name, each in befores.items()})


def wrap_loaders(layer: Any, wraps: Mapping[str, Wrap]) -> None:
    """Wraps the loader of each parameter that `wraps` names."""
    from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

    held_back = False
    for name, wrap in wraps.items():
        parameter = getattr(layer, name)
        loader = loader_of(parameter)
        assert loader is not None
        held_back |= is_held_back(parameter)
        parameter.weight_loader = wrap_loader(loader, layer, wrap)
        vars(parameter).pop("weight_loader_numel", None)  # the padding is now loaded too
    if held_back:
        initialize_online_processing(layer)
