"""Presents integer weights to vLLM in smaller groups, each with the scale of the one it is in."""

import copy
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def _finer(settings: Any, times: int) -> Any:
    settings = copy.copy(settings)
    if (getattr(settings, "group_size", None) or 0) > 0:
        settings.group_size //= times
    return settings


def with_finer_groups(quant_config: Any, times: int) -> Any:
    """A copy, since the model's other layers share the config."""
    if times == 1:
        return quant_config
    config = _finer(quant_config, times)
    if schemes := getattr(config, "target_scheme_map", None):  # compressed-tensors
        config.target_scheme_map = {
            target: scheme | {"weights": _finer(scheme["weights"], times)}
            for target, scheme in schemes.items()
        }
    return config


def repeated(tensor: "Tensor", dim: int, times: int) -> "Tensor":
    """`dim` counts from the end."""
    import torch

    return torch.stack([tensor] * times, dim).flatten(dim - 1, dim)
