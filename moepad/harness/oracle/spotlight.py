"""Inputs that each single out a few columns of an expert, so that losing them cannot hide in noise.

A random token spreads over every column: one group of 16 in 8192 changes its output by 4%, less
than quantising the activations does. A token that is the sum of 16 gate rows and their up rows
excites those columns far above the rest, and its output is mostly theirs.
"""

import math

import torch

from moepad.harness.oracle import fp4, weights
from moepad.shared.padding import NVFP4_GROUP

SPAN = NVFP4_GROUP
"""The smallest group of any format."""


def _on_grid(states: torch.Tensor) -> torch.Tensor:
    grid = torch.tensor(fp4.MAGNITUDES, device=states.device)
    scaled = states * (2 / states.square().mean(1, keepdim=True).sqrt())
    nearest = grid[torch.bucketize(scaled.abs(), (grid[1:] + grid[:-1]) / 2)]
    nearest[:, ::SPAN] = 6
    return nearest.copysign(states)


def _step(response: float) -> float:
    """The power of two that brings a projection of this size near 2, below every clamp."""
    return 2.0 ** round(math.log2(2 / response))


def on_intermediate(
    expert: weights.Expert, gated: bool, spans: slice = slice(None)
) -> torch.Tensor:
    """One token for each of these runs of 16 intermediate columns."""
    states = None
    for projection in (expert.gate, expert.up)[not gated :]:
        dense = projection.dense()
        rows = torch.nn.functional.pad(
            dense / dense.norm(dim=1, keepdim=True), (0, 0, 0, -len(dense) % SPAN)
        )
        summed = rows.unflatten(0, (-1, SPAN))[spans].sum(1)
        states = summed if states is None else states + summed
    assert states is not None
    norm, hidden = float(dense.norm(dim=1).median()), dense.shape[1]
    return _on_grid(states) * _step(2 * norm * math.sqrt(hidden / (SPAN * (1 + gated))))


def on_hidden(hidden: int, device: torch.device) -> torch.Tensor:
    """One token for each run of 16 hidden columns, with zeros in all the others."""
    runs = -(-hidden // SPAN)
    states = weights.grid_states(runs, hidden, torch.Generator("cpu").manual_seed(0)).to(device)
    own = torch.arange(hidden, device=device) // SPAN == torch.arange(runs, device=device)[:, None]
    return states * own * _step(8 * math.sqrt(SPAN / hidden))
