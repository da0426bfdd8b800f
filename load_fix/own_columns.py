"""Has a layer's loaders copy the columns that a fix dealt to this rank, in place of an equal
share."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from moepad.shared import fix_log
from moepad.shared.fix import Function, Patch
from moepad.shared.layers import FUSED_MOE, live_columns, logical_intermediate
from moepad.shared.protocols import MoEConfig, RoutedExperts
from moepad.shared.state import state_of

if TYPE_CHECKING:
    from torch import Tensor

LAYER = f"{FUSED_MOE}.routed_experts"
LOADERS = (
    Patch(
        LAYER,
        "RoutedExperts._load_w13",
        None,
        ("self", "expert_data", "shard_dim", "shard_id", "loaded_weight", "tp_rank"),
    ),
    Patch(
        LAYER,
        "RoutedExperts._load_w2",
        None,
        ("self", "expert_data", "shard_dim", "loaded_weight", "tp_rank"),
    ),
)
_PACKINGS = (1, 2, 4, 8)


def _cut(config: MoEConfig, group: int, tensor: "Tensor", dim: int) -> tuple["Tensor", int]:
    """This rank's part of a whole tensor, and how many columns one of its entries stands for."""
    logical, columns = logical_intermediate(config), live_columns(config)
    # An entry is one column, a packed word of a few, or a scale for a group.
    steps = (step for step in (*_PACKINGS, group) if -(-logical // step) == tensor.shape[dim])
    step = next(steps, None)
    if step is None or (columns and columns.start % step):
        raise fix_log.RefusedError(
            f"moepad: {state_of(config).resharded_by} cannot shard a tensor of shape "
            f"{tuple(tensor.shape)} for an intermediate size of {logical}. "
            "Use --enable-expert-parallel."
        )
    return tensor.narrow(dim, columns.start // step, -(-len(columns) // step)), step


def padded(tensor: "Tensor", dim: int, size: int) -> "Tensor":
    import torch

    missing = size - tensor.shape[dim]
    return torch.nn.functional.pad(tensor, (0, 0) * (tensor.ndim - dim - 1) + (0, missing))


def _zero(tensor: "Tensor") -> None:
    import torch

    # `zero_` lacks the 4-bit and exponent-only dtypes.
    (tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor).zero_()


def _wrap_loader(
    config: MoEConfig, group: int, on_load: Callable[[], None], original: Function
) -> Function:
    """Wraps `_load_w13` or `_load_w2`: we cut out this rank's groups, and it only copies them."""
    import torch

    signature = inspect.signature(original)

    def load(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        tensor, dim = given["loaded_weight"], given["shard_dim"]
        if tensor.ndim and not given.get("load_full"):
            mine, target = _cut(config, group, tensor, dim)[0], given["expert_data"]
            if "shard_id" in given and config.is_act_and_mul:
                target = target.chunk(2, dim)[given["shard_id"] == "w3"]
            # A zero scale makes a weight zero whatever its code, so integers need no more.
            _zero(target)
            if "load_full" in signature.parameters:
                given.update(loaded_weight=mine, load_full=True)
            else:  # this loader always takes an equal share, so make every share ours
                given["loaded_weight"] = torch.cat([mine] * config.tp_size, dim)
            on_load()
        return original(*call.args, **call.kwargs)

    return load


def has_own_zero_point_loader(layer: RoutedExperts) -> bool:
    """As the Triton fallback for GPTQ and AWQ has."""
    zeros = getattr(layer, "w13_qzeros", None)
    return zeros is not None and zeros.numel() > 0 and zeros.weight_loader != layer.weight_loader


def _wrap_zero_points(config: MoEConfig, group: int, dim: int, original: Function) -> Function:
    """That loader cuts an equal share, so every share is made ours."""
    import torch

    @functools.wraps(original)
    def load(param: "Tensor", loaded_weight: "Tensor", *args: Any, **kwargs: Any) -> Any:
        mine, step = _cut(config, group, loaded_weight, dim)
        mine = padded(mine, dim, config.intermediate_size_per_partition // step)
        return original(param, torch.cat([mine] * config.tp_size, dim), *args, **kwargs)

    return load


def load_own_columns(
    layer: RoutedExperts, group: int, on_load: Callable[[], None] = lambda: None
) -> None:
    """The layer's state must already hold its share."""
    config = layer.moe_config
    layer._load_w13 = _wrap_loader(config, group, on_load, layer._load_w13)
    layer._load_w2 = _wrap_loader(config, group, on_load, layer._load_w2)
    if has_own_zero_point_loader(layer):
        for name, dim in (("w13_qzeros", 1), ("w2_qzeros", 0)):
            zeros = getattr(layer, name)
            zeros.weight_loader = _wrap_zero_points(config, group, dim, zeros.weight_loader)
