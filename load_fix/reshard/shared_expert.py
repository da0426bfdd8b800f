"""align-shards for a shared expert, which is two linear layers, when TP would cut its FP8 blocks.

Both get zero columns at the end, up to whole blocks for every rank. The down projection decides:
it is the one that vLLM refuses in every FP8 format.
"""

import functools
import inspect
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from moepad.load_fix.reshard.widen import Axis, precede_loaders, widened
from moepad.shared import fix_log
from moepad.shared.fix import Function, Patch
from moepad.shared.plan import ALIGN_SHARDS, shared_expert_width
from moepad.shared.state import LayerState, Share, remember, state_of

if TYPE_CHECKING:
    from torch import Tensor

_CUT_BLOCK = re.compile(r"(?:divisible by weight quantization block_k =|FP8.* divisible by) (\d+)")
_STEPS = (1, 32, 64, 128)
"""The columns of a weight, and of a scale."""


def _size_for_down(linear: Any, given: dict[str, Any], error: ValueError | None) -> int | None:
    cut = _CUT_BLOCK.search(str(error))
    ranks = linear.tp_size
    return cut and shared_expert_width(given["input_size"], ranks, int(cut[1])) * ranks


def _size_for_up(linear: Any, given: dict[str, Any], error: ValueError | None) -> int | None:
    """Whatever the down projection will get, as a trial of one without memory shows."""
    import torch
    from vllm.model_executor.layers.linear import RowParallelLinear

    sizes = given.get("output_sizes") or [given["output_size"]]
    if len(set(sizes)) > 1 or sizes[0] % (_STEPS[-1] * linear.tp_size) == 0:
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


def _load_widened(linear: Any, dim: int, logical: int, size: int, halves: int) -> None:
    ranks, rank, name = linear.tp_size, linear.tp_rank, linear.prefix.rpartition(".")[0]
    width = size // ranks
    axis = Axis(logical, range(logical)[rank * width :][:width], width, ranks, rank)
    remember(linear, LayerState(Share(logical, axis.columns), ALIGN_SHARDS))
    fix_log.entries[ALIGN_SHARDS].committed = True
    effect = (
        f"a shared expert's {logical} columns over {ranks} ranks would cut FP8 blocks, so it is "
        f"padded with zeros to {width} columns on each rank"
    )

    def before(given: dict[str, Any]) -> "Tensor":
        import torch

        tensor: Tensor = given["loaded_weight"]
        fix_log.took_effect(ALIGN_SHARDS, name, effect)
        if given["param"].ndim <= dim or given["param"].numel() <= halves:
            return tensor
        fused = not isinstance(given.get("loaded_shard_id"), int)  # gate and up in one tensor
        parts = [widened(part, {dim: axis}, _STEPS) for part in tensor.chunk(halves * fused or 1)]
        return torch.cat([part.contiguous().view(torch.uint8) for part in parts]).view(tensor.dtype)

    precede_loaders(linear, before)


def _wrap_init(argument: str, original: Function) -> Function:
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
            ALIGN_SHARDS, _size_for_down if is_down else _size_for_up, linear, given, error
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
        _load_widened(linear, int(is_down), sizes[0], size, len(sizes))

    return init


PATCHES = tuple(
    Patch(
        "vllm.model_executor.layers.linear",
        f"{name}.__init__",
        functools.partial(_wrap_init, sized_by[-1]),
        ("self", *sized_by),
    )
    for name, *sized_by in (
        ("MergedColumnParallelLinear", "input_size", "output_sizes"),
        ("ColumnParallelLinear", "input_size", "output_size"),
        ("RowParallelLinear", "input_size"),
    )
)
