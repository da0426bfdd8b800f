"""align-shards for a shared expert, which is two linear layers, when TP would cut its FP8 blocks.

Both get zero columns at the end, up to whole blocks for every rank. They need not know of each
other: vLLM refuses both at the same sizes, and both round to the same one.
"""

import functools
import inspect
import re
from typing import TYPE_CHECKING, Any

from moepad.shared import ledger
from moepad.shared.fix import Function, Patch
from moepad.shared.padding import round_up
from moepad.shared.state import LayerState, Share, remember

if TYPE_CHECKING:
    from torch import Tensor

_LINEAR = "vllm.model_executor.layers.linear"
_CUT_BLOCK = re.compile(r"not divisible by weight quantization block_[nk] = (\d+)")


def _widened(tensor: "Tensor", dim: int, logical: int, size: int, block: int) -> "Tensor":
    """Weights get zeros. Scales repeat their last value, which is sure to be a valid one."""
    import torch

    shape = list(tensor.shape)
    if shape[dim] == logical:
        shape[dim] = size - logical
        more = torch.zeros(shape, dtype=torch.float32, device=tensor.device).to(tensor.dtype)
    elif shape[dim] == -(-logical // block):
        shape[dim] = size // block - shape[dim]
        more = tensor.narrow(dim, -1, 1).expand(shape)
    else:
        raise ledger.RefusedError(
            f"moepad: cannot widen a shared expert's tensor of shape {tuple(tensor.shape)} from "
            f"{logical} columns. Use a smaller --tensor-parallel-size."
        )
    raw = torch.uint8 if tensor.element_size() == 1 else tensor.dtype  # `cat` lacks FP8 on the CPU
    return torch.cat([tensor.view(raw), more.view(raw)], dim).view(tensor.dtype)


def _wrap_loader(
    widen: Function, halves: int, took_effect: Function, original: Function
) -> Function:
    @functools.wraps(original)
    def load(param: "Tensor", loaded_weight: "Tensor", *args: Any, **kwargs: Any) -> Any:
        shard_id = args[0] if args else kwargs.get("loaded_shard_id")
        took_effect()
        if halves == 1 or isinstance(shard_id, int):
            return original(param, widen(loaded_weight), *args, **kwargs)
        for number, half in enumerate(loaded_weight.chunk(halves)):  # gate and up in one tensor
            original(param, widen(half), number)
        return None

    return load


def _wrap_init(fix_id: str, argument: str, original: Function) -> Function:
    signature = inspect.signature(original)
    dim = int(argument == "input_size")

    def init(linear: Any, *args: Any, **kwargs: Any) -> None:
        as_given = dict(vars(linear))
        try:
            original(linear, *args, **kwargs)
            return
        except ValueError as error:
            call = signature.bind(linear, *args, **kwargs)
            given, cut = call.arguments, _CUT_BLOCK.search(str(error))
            sizes = given[argument] if argument == "output_sizes" else [given[argument]]
            # A merged layer's own constructor does this, not the base class's that it calls.
            inner = argument == "output_size" and "output_sizes" in as_given
            if not cut or inner or "share" not in given.get("prefix", "") or len(set(sizes)) > 1:
                raise
        logical, block, ranks = sizes[0], int(cut[1]), linear.tp_size
        size = round_up(logical, block * ranks)
        given[argument] = [size] * len(sizes) if argument == "output_sizes" else size
        vars(linear).clear()
        vars(linear).update(as_given)
        original(*call.args, **call.kwargs)
        step = size // ranks
        remember(
            linear,
            LayerState(Share(logical, range(logical)[linear.tp_rank * step :][:step]), fix_id),
        )
        message = (
            f"a shared expert's {logical} columns over {ranks} ranks would cut blocks of {block}, "
            f"so each rank allocates {step}"
        )
        took_effect = functools.partial(
            ledger.took_effect, fix_id, given["prefix"].rpartition(".")[0], message
        )
        widen = functools.partial(_widened, dim=dim, logical=logical, size=size, block=block)
        for parameter in linear.parameters(recurse=False):
            if parameter.ndim > dim and parameter.numel() > len(sizes):
                parameter.weight_loader = _wrap_loader(
                    widen, len(sizes), took_effect, parameter.weight_loader
                )

    return init


def linear_patches(fix_id: str) -> tuple[Patch, ...]:
    sized_by = {
        "MergedColumnParallelLinear": ("input_size", "output_sizes"),
        "ColumnParallelLinear": ("input_size", "output_size"),
        "RowParallelLinear": ("input_size",),
    }
    return tuple(
        Patch(
            _LINEAR,
            f"{name}.__init__",
            functools.partial(_wrap_init, fix_id, names[-1]),
            ("self", *names),
        )
        for name, names in sized_by.items()
    )
