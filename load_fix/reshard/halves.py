"""Presents integer weights to vLLM in smaller groups, each with the scale of the one it is in."""

import copy
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def with_finer_groups(quant_config: Any, times: int) -> Any:
    """A copy, since the model's other layers share the config."""
    if times > 1 and hasattr(quant_config, "group_size"):
        quant_config = copy.copy(quant_config)
        quant_config.group_size //= times
    return quant_config


def repeated(tensor: "Tensor", dim: int, times: int) -> "Tensor":
    """`dim` counts from the end."""
    import torch

    return torch.stack([tensor] * times, dim).flatten(dim - 1, dim)
