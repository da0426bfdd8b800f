"""Loads a tensor into vLLM's routed experts, and names the kernel that they got."""

from typing import Any

import torch


def load_tensor(experts: Any, name: str, shard_id: str, expert: int, tensor: torch.Tensor) -> None:
    """Loads the tensor through the parameter's own loader. A name that the layer lacks is another
    writer's."""
    parameter = getattr(experts, name, None)
    if not hasattr(parameter, "weight_loader"):
        return
    assert parameter is not None
    if getattr(parameter, "quant_method", None) == "channel" and parameter.ndim == 2:
        tensor = tensor.flatten()  # Quark's
    parameter.weight_loader(parameter, tensor, name, shard_id, expert)


def kernel_name(experts: Any) -> str:
    kernel = experts.quant_method.moe_kernel
    if kernel is None:  # older releases' Triton fallback for integers
        return type(experts.quant_method).__name__
    return f"{type(kernel.fused_experts).__name__}, {type(kernel.prepare_finalize).__name__}"
