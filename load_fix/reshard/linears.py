"""Widens the tensors that reach a linear layer, or a vector with an entry for each head."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from moepad.load_fix.reshard.features import UNPADDED
from moepad.load_fix.reshard.widen import Before, precede_each, widened
from moepad.shared import fix_log
from moepad.shared.formats import is_a, orders_activations
from moepad.shared.layers import method_of
from moepad.shared.state import Axis, LayerState, Share, remember

if TYPE_CHECKING:
    from torch import Tensor

LINEAR = "vllm.model_executor.layers.linear"
_BLOCKS = (32, 64, 128)
_QKV: dict[Any, int] = {"q": 0, "k": 1, "v": 2, "index_q": 3, "index_k": 4}


def is_row_parallel(module: object) -> bool:
    return is_a(type(module), "RowParallelLinear")


def is_cut(module: object) -> bool:
    """Whether it is a linear layer of which each TP rank holds a part."""
    parallel = is_row_parallel(module) or is_a(type(module), "ColumnParallelLinear")
    return parallel and getattr(module, "tp_size", 1) > 1


def cut_sizes(linear: Any) -> list[int]:
    """The sizes of the dimension that TP cuts, one for each matrix that the layer stacks."""
    if is_row_parallel(linear):
        return [linear.input_size]
    return list(getattr(linear, "output_sizes", [linear.output_size]))


def _widening(
    subject: str,
    axes: Sequence[Axis],
    dim: int,
    steps: Sequence[int],
    whole: bool,
    note: Callable[[], None],
) -> Before:
    """An entry of the checkpoint's tensor stands for one of `steps` columns."""

    def before(given: dict[str, Any]) -> "Tensor":
        import torch

        tensor: Tensor = given["loaded_weight"]
        if tensor.ndim <= dim:
            return tensor
        # A wrapper around the loader takes the shard's id without naming it.
        passed_on = (*given.get("args", ()), *given.get("kwargs", {}).values(), None)
        ids = given.get("loaded_shard_id", passed_on[0])
        ids = range(len(axes)) if ids is None else ids if isinstance(ids, tuple) else [ids]
        own = [axes[_QKV.get(each, each)] for each in ids]
        by_step = {step: [-(-axis.logical // step) for axis in own] for step in steps}
        step = next((step for step in steps if sum(by_step[step]) == tensor.shape[dim]), steps[0])
        sizes = by_step[step]
        if sum(sizes) != tensor.shape[dim]:
            raise fix_log.RefusedError(
                f"moepad: {subject} cannot shard a tensor of shape {tuple(tensor.shape)}: the "
                f"config implies {sum(sizes)} entries in dimension {dim}."
            )
        note()
        pairs = zip(tensor.split(sizes, dim), own, strict=True)
        parts = [widened(part, {dim: axis}, (step,), whole) for part, axis in pairs]
        if len(parts) == 1:
            return parts[0]
        bits = torch.uint8 if tensor.element_size() == 1 else tensor.dtype  # `cat` lacks FP8
        return torch.cat([part.view(bits) for part in parts], dim).view(tensor.dtype)

    return before


def _keeps_whole(axes: Sequence[Axis], step: int) -> bool:
    return not any(a.width % step or (a.columns and a.columns.start % step) for a in axes)


def widen_linear(linear: Any, fix_id: str, axes: Sequence[Axis], note: Callable[[], None]) -> None:
    """vLLM has built it at the axes' widths. `note` is called for each tensor that is widened."""
    subject, row = f"{fix_id}: {linear.prefix}", is_row_parallel(linear)
    if row and orders_activations(method_of(linear)):
        raise fix_log.RefusedError(
            f"moepad: {subject} has activation ordering, so its columns cannot be padded. "
            f"Use {UNPADDED}."
        )
    whole = linear.tp_size == 1  # the model itself then picks out its rank's part
    held = sum(axis.width * (axis.ranks if whole else 1) for axis in axes)
    befores = {}
    for name, parameter in linear.named_parameters(recurse=False):
        dim = getattr(parameter, "input_dim" if row else "output_dim", None)
        if dim is None:
            continue
        step, rest = divmod(held, parameter.shape[dim] or held + 1)
        if rest or not _keeps_whole(axes, step):
            raise fix_log.RefusedError(
                f"moepad: {subject} cannot be padded without cutting the groups of its {name}. "
                f"Use {UNPADDED}."
            )
        # A method may repeat the scales of a block for each of its rows, as it loads them.
        blocks = (size for size in _BLOCKS if "scale" in name and _keeps_whole(axes, size))
        befores[name] = _widening(f"{subject}.{name}", axes, dim, (step, *blocks), whole, note)
    share = Share(axes[0].logical, axes[0].columns)
    remember(linear, LayerState(share, fix_id, axes=tuple(axes)))
    precede_each(linear, befores)


def widening_of_vector(subject: str, axis: Axis, note: Callable[[], None]) -> Before:
    return _widening(subject, [axis], 0, (1,), True, note)
