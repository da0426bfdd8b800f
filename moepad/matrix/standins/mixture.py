"""The weighted sum over experts that every kernel stand-in ends in."""

from collections.abc import Callable

import torch


def mix(
    states: torch.Tensor,
    local_ids: torch.Tensor,
    weights: torch.Tensor,
    count: int,
    expert: Callable[[int, torch.Tensor], torch.Tensor],
    width: int,
) -> torch.Tensor:
    """`expert(index, tokens)` for each of `count` local experts. Other ids are not ours."""
    total = states.new_zeros((len(states), width))
    for index in range(count):
        share = ((local_ids == index) * weights.float()).sum(-1, keepdim=True)
        if states.is_cpu:
            tokens = share.flatten().nonzero().flatten()
            total[tokens] += share[tokens] * expert(index, states[tokens])
        else:
            # Picking tokens would wait for the GPU, and could not be captured in a graph.
            total += torch.where(share != 0, share * expert(index, states), 0)
    return total


def swiglu(
    gate: torch.Tensor,
    up: torch.Tensor,
    alpha: float | torch.Tensor = 1.0,
    beta: float | torch.Tensor = 0.0,
    limit: torch.Tensor | None = None,
) -> torch.Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + beta)


def top_k(logits: torch.Tensor, k: int, renormalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    weights, ids = logits.float().softmax(-1).topk(k)
    return (weights / weights.sum(-1, keepdim=True) if renormalize else weights), ids
