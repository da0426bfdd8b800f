"""Slices MoE LoRA adapters at the columns that the layer's base weights hold."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from moepad.shared import fix_log
from moepad.shared.fix import Function, Patch
from moepad.shared.layers import is_gpt_oss, live_columns, logical_intermediate
from moepad.shared.protocols import LoraLayer, RoutedExperts

if TYPE_CHECKING:
    from torch import Tensor

LORA = "vllm.lora.layers.fused_moe"
FixOf = Callable[[LoraLayer], str]
"""The fix that is to act on a layer, if any."""


class Slicer(NamedTuple):
    """A method of vLLM's that cuts a rank's columns out of one matrix of an adapter."""

    name: str
    tensor: str
    """Its parameter."""
    dim: int
    halves: int


GATE_OR_UP = Slicer("FusedMoEWithLoRA._slice_w13_b", "w13_lora_b", 1, 1)
DOWN = Slicer("FusedMoEWithLoRA._slice_w2_a", "w2_lora_a", 2, 1)
GATE_AND_UP = Slicer("FusedMoE3DWithLoRA._slice_w13_b", "w13_lora_b", 1, 2)


def padded(tensor: "Tensor", dim: int, size: int) -> "Tensor":
    import torch

    missing = size - tensor.shape[dim]
    return torch.nn.functional.pad(tensor, (0, 0) * (tensor.ndim - dim - 1) + (0, missing))


def _shard(experts: RoutedExperts, tensor: "Tensor", dim: int, halves: int) -> "Tensor":
    """This rank's part of `tensor`, zero-padded and laid out as its base weights are."""
    import torch

    config = experts.moe_config
    columns, allocated = live_columns(config, experts), config.intermediate_size_per_partition
    if halves == 2 and is_gpt_oss(config):
        rows = tensor.narrow(dim, 2 * columns.start, 2 * len(columns))
        return padded(rows, dim, 2 * allocated)
    parts = [half.narrow(dim, columns.start, len(columns)) for half in tensor.chunk(halves, dim)]
    return torch.cat([padded(part, dim, allocated) for part in parts], dim)


def is_misplaced(slicer: Slicer, layer: LoraLayer, stock: Callable[["Tensor"], "Tensor"]) -> bool:
    """Whether the `stock` slicer cuts an adapter at other columns than the base weights hold."""
    import torch

    experts, (_, _, dim, halves) = layer.base_layer.routed_experts, slicer
    size = halves * logical_intermediate(experts.moe_config)
    numbered = torch.arange(1, size + 1, device="cpu").reshape(1, 1, size).movedim(2, dim)
    right = _shard(experts, numbered, dim, halves)
    return not torch.equal(padded(stock(numbered), dim, right.shape[dim]), right)


def _wrap(fix_of: FixOf, slicer: Slicer, original: Function) -> Function:
    dim, halves = slicer.dim, slicer.halves

    def needs_mending(layer: LoraLayer, tensor: "Tensor", stock: Function) -> bool:
        # Warm-up adapters come at the padded size, and hold only zeros.
        size = halves * logical_intermediate(layer.base_layer.routed_experts.moe_config)
        return tensor.shape[dim] == size and is_misplaced(slicer, layer, stock)

    def slice_adapter(layer: LoraLayer, tensor: "Tensor", *args: Any, **kwargs: Any) -> Any:
        def stock(tensor: "Tensor") -> Any:
            return original(layer, tensor, *args, **kwargs)

        fix_id = fix_of(layer)
        if not fix_id or not fix_log.decide(fix_id, needs_mending, layer, tensor, stock):
            return stock(tensor)
        experts = layer.base_layer.routed_experts
        config, columns = experts.moe_config, live_columns(experts.moe_config, experts)
        fix_log.took_effect(
            fix_id,
            id(config),
            f"LoRA adapters are sliced at columns {columns.start} to {columns.stop}, like the base "
            f"weights, and zero-padded to {config.intermediate_size_per_partition}",
        )
        return _shard(experts, tensor, dim, halves)

    return slice_adapter


def lora_patches(fix_of: FixOf) -> tuple[Patch, ...]:
    return tuple(
        Patch(LORA, each.name, functools.partial(_wrap, fix_of, each), ("self", each.tensor))
        for each in (GATE_OR_UP, DOWN, GATE_AND_UP)
    )
