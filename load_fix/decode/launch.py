"""Launches the decode kernels."""

from typing import NamedTuple

import torch
from torch import Tensor
from vllm.triton_utils import triton

from moepad.load_fix.decode import by_expert, by_pair
from moepad.load_fix.decode.matrices import Matrices, Matrix
from moepad.shared.padding import round_up

_SUMMED_ROWS = 256


class ProgramTile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1

    def options(self, most_columns: int) -> dict[str, int]:
        columns = min(self.columns, max(16, triton.next_power_of_2(most_columns)))
        sizes = {"ROWS": self.rows, "COLUMNS": columns}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


class Way(NamedTuple):
    """Which kernels run, and with which tiles."""

    tokens: int
    """The most in a batch. Fewer take the same compiled kernels."""
    by_expert: bool
    gate_up: ProgramTile
    down: ProgramTile


def _sizes(x: Tensor, inner: Tensor, experts: Matrices) -> dict[str, int]:
    return {"HIDDEN": x.shape[1], "LIVE": experts.live, "WIDTH": inner.shape[1]}


def _inner(x: Tensor, ids: Tensor, experts: Matrices) -> Tensor:
    return x.new_empty((ids.numel(), round_up(experts.live, 16)))


def _by_pair(experts: Matrices, way: Way, x: Tensor, shares: Tensor, ids: Tensor) -> Tensor:
    (w13, w2, live, _, expert_map), (tokens, top_k), hidden = experts, ids.shape, x.shape[1]
    inner, out = _inner(x, ids, experts), torch.empty_like(x)
    sizes = _sizes(x, inner, experts) | {"TOP_K": top_k}
    by_pair.gate_up[triton.cdiv(live, way.gate_up.rows), ids.numel()](
        x, ids, expert_map, w13.weights, w13.scales, inner,
        **sizes, **experts.first_rows(), **w13.constants(), **way.gate_up.options(hidden),
    )  # fmt: skip
    by_pair.down[triton.cdiv(hidden, way.down.rows), tokens](
        inner, ids, expert_map, shares, w2.weights, w2.scales, out,
        SLOTS=triton.next_power_of_2(top_k), **sizes, **w2.constants(), **way.down.options(live),
    )  # fmt: skip
    return out


def _within_a_block(matrix: Matrix, tile: ProgramTile, length: int) -> dict[str, int]:
    """A product is scaled as a whole, so its columns must share their scale."""
    return matrix.constants() | tile.options(min(length, matrix.block[1] or length))


def _by_expert(experts: Matrices, way: Way, x: Tensor, shares: Tensor, ids: Tensor) -> Tensor:
    (w13, w2, live, _, expert_map), (tokens, top_k), hidden = experts, ids.shape, x.shape[1]
    pairs, held = ids.numel(), len(w13.weights)
    group_is_expert = held <= way.tokens * top_k
    most = max(triton.next_power_of_2(way.tokens * top_k), by_expert.AT_ONCE.value)
    groups = x.new_empty((held if group_is_expert else pairs, 2 + most), dtype=torch.int32)
    inner, parts = _inner(x, ids, experts), x.new_empty((pairs, hidden))
    sizes, out = _sizes(x, inner, experts) | {"PAIRS": most}, torch.empty_like(x)
    by_expert.gate_up[triton.cdiv(live, way.gate_up.rows), len(groups)](
        x, ids, expert_map, w13.weights, w13.scales, inner, groups, pairs,
        GROUP_IS_EXPERT=group_is_expert, TOP_K=top_k,
        **sizes, **experts.first_rows(), **_within_a_block(w13, way.gate_up, hidden),
    )  # fmt: skip
    by_expert.down[triton.cdiv(hidden, way.down.rows), len(groups)](
        inner, groups, w2.weights, w2.scales, parts, **sizes, **_within_a_block(w2, way.down, live)
    )
    by_expert.weighted_sum[triton.cdiv(hidden, _SUMMED_ROWS), tokens](
        parts, ids, expert_map, shares, out,
        hidden, top_k, triton.next_power_of_2(top_k), _SUMMED_ROWS,
    )  # fmt: skip
    return out


def run(experts: Matrices, way: Way, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    """This rank's share of the routed output."""
    if not experts.live:
        return torch.zeros_like(x)
    given = (each.contiguous() for each in (x, topk_weights, topk_ids))
    return (_by_expert if way.by_expert else _by_pair)(experts, way, *given)
