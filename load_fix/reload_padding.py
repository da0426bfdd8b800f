"""reload-padding: a reload starts from zeroed tensors, as the first load does."""

import functools
import inspect
import sys
from typing import Any

from moepad.shared import ledger
from moepad.shared.dirty import dirty_allocator
from moepad.shared.fix import Fix, Function, Patch
from moepad.shared.layers import layer_padding, loaded_config

_META = "vllm.model_executor.model_loader.reload.meta"


@functools.cache
def _leaves_garbage(materialize: Function) -> bool:
    import torch

    meta = torch.empty(8, device="meta")
    with torch.device("cpu"), dirty_allocator():
        return bool(materialize(meta).any())


def _wrap_tensor(original: Function) -> Function:
    # Every tensor, as upstream does it: this function cannot see whose it is, and a loader
    # overwrites all but the padding.
    def materialize_meta_tensor(meta_tensor: Any) -> Any:
        tensor = original(meta_tensor)
        if _leaves_garbage(inspect.unwrap(original)) and not tensor.is_meta:
            tensor.untyped_storage().fill_(0)  # `zero_` lacks the 4-bit dtypes
        return tensor

    return materialize_meta_tensor


def _wrap_layer(original: Function) -> Function:
    def materialize_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
        on_meta = any(parameter.is_meta for parameter in layer.parameters(recurse=False))
        result = original(layer, *args, **kwargs)
        stock = inspect.unwrap(sys.modules[_META].materialize_meta_tensor)
        if on_meta and hasattr(layer, "expert_map_manager") and _leaves_garbage(stock):
            padding = layer_padding(loaded_config(layer))
            if padding.hidden_pad or padding.intermediate_pad:
                ledger.took_effect(
                    FIX.id,
                    id(layer.moe_config),
                    f"reloaded experts keep their zero padding ({padding.hidden_pad} hidden and "
                    f"{padding.intermediate_pad} intermediate columns)",
                )
        return result

    return materialize_layer


FIX = Fix(
    id="reload-padding",
    symptom="reloading the same checkpoint changes the output or gives NaN: the padding is left "
    "as the allocator handed it out",
    upstream="https://github.com/vllm-project/vllm/issues/50523",
    retirement="vLLM zeroes the tensors that it materialises for a reload (0.34.0 and later)",
    patches=(
        Patch(_META, "materialize_meta_tensor", _wrap_tensor, ("meta_tensor",)),
        Patch(_META, "materialize_layer", _wrap_layer, ("layer",)),
    ),
)
