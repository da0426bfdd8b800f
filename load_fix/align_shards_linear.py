"""align-shards for a shared expert, which is two linear layers, when TP would cut its FP8 blocks.

Both get zero columns at the end, up to whole blocks for every rank. The down projection decides:
it is the one that vLLM refuses in every FP8 format.
"""

import functools
import inspect
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from moepad.shared import fix_log
from moepad.shared.fix import Function, Patch
from moepad.shared.padding import round_up
from moepad.shared.state import LayerState, Share, remember, state_of

if TYPE_CHECKING:
    from torch import Tensor

_LINEAR = "vllm.model_executor.layers.linear"
_CUT_BLOCK = re.compile(r"(?:divisible by weight quantization block_k =|FP8.* divisible by) (\d+)")
_LARGEST_BLOCK = 128


def _widened(tensor: "Tensor", dim: int, logical: int, size: int) -> "Tensor":
    """Weights get zeros. Scales repeat their last value, which is sure to be a valid one."""
    import torch

    shape = list(tensor.shape)
    if shape[dim] == logical:
        shape[dim] = size - logical
        more = torch.zeros(shape, dtype=torch.float32, device=tensor.device).to(tensor.dtype)
    elif block := next((b for b in (32, 64, 128) if shape[dim] == -(-logical // b)), None):
        shape[dim] = size // block - shape[dim]
        more = tensor.narrow(dim, -1, 1).expand(shape)
    else:
        raise fix_log.RefusedError(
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


def _size_for_down(linear: Any, given: dict[str, Any], error: ValueError | None) -> int | None:
    cut = _CUT_BLOCK.search(str(error))
    return round_up(given["input_size"], int(cut[1]) * linear.tp_size) if cut else None


def _size_for_up(linear: Any, given: dict[str, Any], error: ValueError | None) -> int | None:
    """Whatever the down projection will get, as a trial of one without memory shows."""
    import torch
    from vllm.model_executor.layers.linear import RowParallelLinear

    sizes = given.get("output_sizes") or [given["output_size"]]
    if len(set(sizes)) > 1 or sizes[0] % (_LARGEST_BLOCK * linear.tp_size) == 0:
        return None
    if linear.tp_size == 1 or not (
        error or any(p.element_size() == 1 for p in linear.parameters())
    ):
        return None
    prefix = f"{given['prefix'].rpartition('.')[0]}.down_proj"
    with suppress(ValueError), torch.device("meta"):
        down = RowParallelLinear(
            sizes[0],
            given["input_size"],
            bias=False,
            quant_config=given["quant_config"],
            prefix=prefix,
        )
        return int(down.input_size) if state_of(down).share else None
    return None


def _load_widened(fix_id: str, linear: Any, dim: int, logical: int, size: int, halves: int) -> None:
    step, name = size // linear.tp_size, linear.prefix.rpartition(".")[0]
    remember(
        linear, LayerState(Share(logical, range(logical)[linear.tp_rank * step :][:step]), fix_id)
    )
    message = (
        f"a shared expert's {logical} columns over {linear.tp_size} ranks would cut FP8 blocks, "
        f"so each rank allocates {step}"
    )
    took_effect = functools.partial(fix_log.took_effect, fix_id, name, message)
    widen = functools.partial(_widened, dim=dim, logical=logical, size=size)
    for parameter in linear.parameters(recurse=False):
        if parameter.ndim > dim and parameter.numel() > halves:
            parameter.weight_loader = _wrap_loader(
                widen, halves, took_effect, parameter.weight_loader
            )


def _wrap_init(fix_id: str, argument: str, original: Function) -> Function:
    signature, is_down = inspect.signature(original), argument == "input_size"

    def init(linear: Any, *args: Any, **kwargs: Any) -> None:
        call, as_given = signature.bind(linear, *args, **kwargs), dict(vars(linear))
        given, error = call.arguments, None
        # A merged layer is widened in its own constructor, not in that of its base.
        inner = argument == "output_size" and "output_sizes" in as_given
        if inner or "share" not in given.get("prefix", "") or not given.get("quant_config"):
            original(*call.args, **call.kwargs)
            return
        try:
            original(*call.args, **call.kwargs)
        except ValueError as refusal:
            error = refusal
        size = fix_log.decide(
            fix_id, _size_for_down if is_down else _size_for_up, linear, given, error
        )
        if size is None:
            if error:
                raise error
            return
        sizes = given[argument] if argument == "output_sizes" else [given[argument]]
        given[argument] = [size] * len(sizes) if argument == "output_sizes" else size
        vars(linear).clear()
        vars(linear).update(as_given)
        original(*call.args, **call.kwargs)
        _load_widened(fix_id, linear, int(is_down), sizes[0], size, len(sizes))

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
