"""Slices the LoRA adapter of a merged linear layer at the rows that its base weights hold.

vLLM takes an adapter that covers such a layer whole for two equal halves. Qwen3-Next's
`in_proj_qkvz` and `in_proj_ba` are each one matrix.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from moepad.shared import fix_log
from moepad.shared.fix import Fault, Function, ModelBuild, Patch
from moepad.shared.formats import is_a

if TYPE_CHECKING:
    from torch import Tensor

_LORA = "vllm.lora.layers.column_parallel_linear"


def _is_merged_and_cut(linear: Any) -> bool:
    return is_a(type(linear), "MergedColumnParallelLinear") and linear.tp_size > 1


def _shard(linear: Any, lora_b: "Tensor") -> "Tensor":
    import torch

    matrices = lora_b.split(list(linear.output_sizes))
    return torch.cat([each.chunk(linear.tp_size)[linear.tp_rank] for each in matrices])


def _is_misplaced(linear: Any, stock: Callable[["Tensor"], "Tensor"]) -> bool:
    import torch

    numbered = torch.arange(sum(linear.output_sizes), device="cpu")[:, None]
    return not torch.equal(stock(numbered), _shard(linear, numbered))


def _needs_mending(linear: Any, lora_b: "Tensor", stock: Function) -> bool:
    # Warm-up adapters have one rank's rows, and hold only zeros.
    is_whole = _is_merged_and_cut(linear) and len(lora_b) == sum(linear.output_sizes)
    return is_whole and _is_misplaced(linear, stock)


def _wrap(fix_id: str, original: Function) -> Function:
    def slice_lora_b(layer: Any, lora_b: "Tensor", *args: Any, **kwargs: Any) -> Any:
        def stock(tensor: "Tensor") -> Any:
            return original(layer, tensor, *args, **kwargs)

        linear = layer.base_layer
        if not fix_log.decide(fix_id, _needs_mending, linear, lora_b, stock):
            return stock(lora_b)
        name = linear.prefix.rpartition(".")[2]
        effect = f"LoRA adapters of {name} are sliced like its base weights, not in two halves"
        fix_log.took_effect(fix_id, id(linear), effect)
        return _shard(linear, lora_b)

    return slice_lora_b


def _would_misplace(linear: Any) -> bool:
    """The adapters' layers are made only after the load. This one has no weights."""
    adapted = import_module(_LORA).ColumnParallelLinearWithLoRA(linear)
    return _is_misplaced(linear, partial(inspect.unwrap(type(adapted).slice_lora_b), adapted))


def faults(build: ModelBuild) -> Iterator[Fault]:
    merged = filter(_is_merged_and_cut, build.model.modules())
    single = next((each for each in merged if len(each.output_sizes) == 1), None)
    if single is not None and _would_misplace(single):
        name = single.prefix.rpartition(".")[2]
        yield Fault(f"an adapter of {name} is sliced at other rows than its weights", certain=False)


def patch(fix_id: str) -> Patch:
    name = "ColumnParallelLinearWithLoRA.slice_lora_b"
    return Patch(_LORA, name, partial(_wrap, fix_id), ("self", "lora_b"))
