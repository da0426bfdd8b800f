"""Launches the decode kernels."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.triton_utils import triton

from moepad.load_fix.decode import by_expert, by_pair
from moepad.load_fix.decode.matrices import Matrices, Matrix
from moepad.shared.padding import round_up

_SUMMED_ROWS = 256


@cache
def _early() -> dict[str, bool]:
    """The options of a programmatic dependent launch, which hides most of a launch's delay."""
    can = torch.version.cuda and torch.cuda.is_available()
    if can and torch.cuda.get_device_capability() >= (9, 0):
        return {"EARLY": True, "launch_pdl": True}
    return {"EARLY": False}


class ProgramTile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1
    convert: bool = False

    def options(self, most_columns: int) -> dict[str, int]:
        columns = min(self.columns, max(32, triton.next_power_of_2(most_columns)))
        sizes = {"ROWS": self.rows, "COLUMNS": columns}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages} | _early()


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


def _within_blocks(matrix: Matrix, tile: ProgramTile, length: int, halves: int) -> dict[str, int]:
    """Each half of a product is scaled as a whole, so it must lie within one block."""
    rows, columns = matrix.block
    if columns:
        tile, length = tile._replace(rows=min(tile.rows, rows * halves)), min(length, columns)
    return matrix.constants() | tile.options(length)


def _by_expert(experts: Matrices, way: Way, x: Tensor, shares: Tensor, ids: Tensor) -> Tensor:
    (w13, w2, live, _, expert_map), (tokens, top_k), hidden = experts, ids.shape, x.shape[1]
    pairs, held = ids.numel(), len(w13.weights)
    group_is_expert = held <= way.tokens * top_k
    most = max(triton.next_power_of_2(way.tokens * top_k), by_expert.AT_ONCE.value)
    groups = x.new_empty((held if group_is_expert else pairs, 2 + most), dtype=torch.int32)
    inner, parts = _inner(x, ids, experts), x.new_empty((pairs, hidden))
    sizes, out = _sizes(x, inner, experts) | {"PAIRS": most}, torch.empty_like(x)
    first, second = (
        _within_blocks(w13, way.gate_up, hidden, 1),
        _within_blocks(w2, way.down, live, 2),
    )
    runs = triton.next_power_of_2(triton.cdiv(hidden, first["COLUMNS"]))
    codes, scales = None, None
    if w13.scales is not None:
        codes = torch.empty_like(x, dtype=w13.weights.dtype)
        scales = x.new_empty((tokens, runs), dtype=torch.float32)
    by_expert.prepare[(len(groups) + (0 if codes is None else tokens),)](
        x, ids, expert_map, groups, codes, scales, pairs, len(groups),
        most, group_is_expert, hidden, runs, first["COLUMNS"], **_early(),
    )  # fmt: skip
    by_expert.gate_up[triton.cdiv(live, first["ROWS"]), len(groups)](
        x if codes is None else codes, scales, groups, w13.weights, w13.scales, inner,
        RUNS=runs, TOP_K=top_k, **sizes, **experts.first_rows(), **first,
    )  # fmt: skip
    by_expert.down[triton.cdiv(hidden, second["ROWS"]), len(groups)](
        inner,
        groups,
        w2.weights,
        w2.scales,
        parts,
        CONVERT=way.down.convert,
        **sizes,
        **second,
    )
    by_expert.weighted_sum[triton.cdiv(hidden, _SUMMED_ROWS), tokens](
        parts, ids, expert_map, shares, out,
        hidden, top_k, triton.next_power_of_2(top_k), _SUMMED_ROWS, **_early(),
    )  # fmt: skip
    return out


def run(experts: Matrices, way: Way, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    """This rank's share of the routed output."""
    if not experts.live:
        return torch.zeros_like(x)
    given = (each.contiguous() for each in (x, topk_weights, topk_ids))
    return (_by_expert if way.by_expert else _by_pair)(experts, way, *given)
