"""Seeded router logits, uniform or as skewed as a trained model's."""

import torch

SKEW = 0.5
"""What `tools.bench.granite_skew` measures."""


def logits(draws: int, tokens: int, experts: int, skew: float) -> torch.Tensor:
    """Standard normal, plus a bias for each draw and expert with a standard deviation of `skew`."""
    generator = torch.Generator("cpu").manual_seed(tokens)
    own, bias = (
        torch.randn(draws, rows, experts, generator=generator, device="cpu") for rows in (tokens, 1)
    )
    return own + skew * bias
