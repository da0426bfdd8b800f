"""reload-padding: a reload starts from zeroed tensors, as the first load does."""

import functools
import inspect
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from moepad.shared import fix_log
from moepad.shared.dirty import dirty_allocator
from moepad.shared.fix import Fault, Fix, Function, ModelBuild, Patch
from moepad.shared.layers import layer_padding
from moepad.shared.protocols import RoutedExperts

_META = "vllm.model_executor.model_loader.reload.meta"


@functools.cache
def _leaves_garbage(materialize: Function) -> bool:
    import torch

    meta = torch.empty(8, device="meta")
    with torch.device("cpu"), dirty_allocator():
        return bool(materialize(meta_tensor=meta).any())


def _has_fault(materialize: Function) -> bool:
    return bool(fix_log.decide(FIX.id, _leaves_garbage, inspect.unwrap(materialize)))


def _wrap_tensor(original: Function) -> Function:
    # Every tensor, as upstream does it: this function cannot see whose it is, and a loader
    # overwrites all but the padding.
    def materialize_meta_tensor(*args: Any, **kwargs: Any) -> Any:
        tensor = original(*args, **kwargs)
        if _has_fault(original) and not tensor.is_meta:
            tensor.untyped_storage().fill_(0)  # `zero_` lacks the 4-bit dtypes
        return tensor

    return materialize_meta_tensor


def _sizes(layer: RoutedExperts) -> str | None:
    """What the log says of the layer's padding, or None if it has none."""
    try:
        padding = layer_padding(layer.moe_config, layer)
    except Exception:  # the zeroing reads no size, so it has worked, and the reload must go on
        return "of sizes that this vLLM does not tell"
    if not (padding.hidden_pad or padding.intermediate_pad):
        return None
    return f"{padding.hidden_pad} hidden and {padding.intermediate_pad} intermediate columns"


def _wrap_layer(original: Function) -> Function:
    def materialize_layer(layer: RoutedExperts, *args: Any, **kwargs: Any) -> Any:
        on_meta = any(parameter.is_meta for parameter in layer.parameters(recurse=False))
        result = original(layer, *args, **kwargs)
        materialize = sys.modules[_META].materialize_meta_tensor
        is_moe = hasattr(layer, "expert_map_manager")
        if on_meta and is_moe and _has_fault(materialize) and (sizes := _sizes(layer)):
            fix_log.took_effect(
                FIX.id, id(layer), f"reloaded experts keep their zero padding ({sizes})"
            )
        return result

    return materialize_layer


def _faults(build: ModelBuild) -> Iterator[Fault]:
    try:
        padded = any(map(_sizes, build.layers))
        leaves = padded and _leaves_garbage(
            inspect.unwrap(import_module(_META).materialize_meta_tensor)
        )
    except Exception:  # a doubt about reloads must not stop a first load
        leaves = True
    if leaves:
        detail = "a reload leaves the experts' padding as the allocator handed it out"
        yield Fault(detail, "Restart the server with the new weights", on_reload=True)


FIX = Fix(
    id="reload-padding",
    symptom="reloading the same checkpoint changes the output or gives NaN: the padding is left "
    "as the allocator handed it out",
    upstream="https://github.com/vllm-project/vllm/issues/50523",
    retirement="vLLM zeroes the tensors that it materialises for a reload (0.34.0 and later)",
    faults=_faults,
    patches=(
        Patch(_META, "materialize_meta_tensor", _wrap_tensor, ("meta_tensor",)),
        Patch(_META, "materialize_layer", _wrap_layer, ("layer",)),
    ),
)
