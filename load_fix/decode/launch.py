"""Launches the decode kernels."""

import torch
from torch import Tensor
from vllm.triton_utils import triton

from moepad.load_fix.decode import by_expert, by_pair, marlin
from moepad.load_fix.decode.matrices import Matrices, Matrix
from moepad.load_fix.decode.ways import Kernels, ProgramTile, Way
from moepad.shared.padding import round_up

_SUMMED_ROWS = 256


def _options(matrix: Matrix, tile: ProgramTile, most_columns: int) -> dict[str, int]:
    columns = min(tile.columns, max(32, triton.next_power_of_2(most_columns)))
    sizes = {"ROWS": tile.rows, "COLUMNS": columns}
    return matrix.constants() | sizes | {"num_warps": tile.warps, "num_stages": tile.stages}


def _inner(x: Tensor, ids: Tensor, experts: Matrices) -> tuple[Tensor, dict[str, int]]:
    """Room for each pair's intermediate values, and the sizes that both launches need."""
    width = round_up(experts.live, 16)
    sizes = {"HIDDEN": x.shape[1], "LIVE": experts.live, "WIDTH": width}
    return x.new_empty((ids.numel(), width)), sizes


def _by_pair(experts: Matrices, way: Way, x: Tensor, shares: Tensor, ids: Tensor) -> Tensor:
    w13, w2, (tokens, top_k), hidden = experts.w13, experts.w2, ids.shape, x.shape[1]
    (inner, sizes), out = _inner(x, ids, experts), torch.empty_like(x)
    first, second = way.gate_up.for_unrolling(hidden), way.down.for_unrolling(top_k * experts.live)
    by_pair.gate_up[triton.cdiv(experts.live, first.rows), ids.numel()](
        x, ids, experts.expert_map, w13.weights, w13.scales, inner,
        TOP_K=top_k, **sizes, **experts.first_rows(), **_options(w13, first, hidden),
    )  # fmt: skip
    by_pair.down[triton.cdiv(hidden, second.rows), tokens](
        inner, ids, experts.expert_map, shares, w2.weights, w2.scales, out, TOP_K=top_k,
        **sizes, **_options(w2, second, top_k * experts.live),
    )  # fmt: skip
    return out


def _within_blocks(matrix: Matrix, tile: ProgramTile, length: int, halves: int) -> dict[str, int]:
    """Each half of a product is scaled as a whole, so it must lie within one block."""
    rows, columns = matrix.block
    if columns:
        tile, length = tile._replace(rows=min(tile.rows, rows * halves)), min(length, columns)
    return _options(matrix, tile, length)


def _by_expert(experts: Matrices, way: Way, x: Tensor, shares: Tensor, ids: Tensor) -> Tensor:
    w13, w2, (tokens, top_k), hidden = experts.w13, experts.w2, ids.shape, x.shape[1]
    first = _within_blocks(w13, way.gate_up, hidden, 1)
    second = _within_blocks(w2, way.down, experts.live, 2)
    pairs, held = ids.numel(), len(w13.weights)
    group_is_expert = held <= way.tokens * top_k
    most = max(triton.next_power_of_2(way.tokens * top_k), by_expert.AT_ONCE.value)
    groups = x.new_empty((held if group_is_expert else pairs, 2 + most), dtype=torch.int32)
    runs = triton.next_power_of_2(triton.cdiv(hidden, first["COLUMNS"]))
    codes, scales = None, None
    if w13.scales is not None:
        codes = torch.empty_like(x, dtype=w13.weights.dtype)
        scales = x.new_empty((tokens, runs), dtype=torch.float32)
    (inner, sizes), parts = _inner(x, ids, experts), x.new_empty((pairs, hidden))
    out = torch.empty_like(x)

    by_expert.prepare[(len(groups) + (0 if codes is None else tokens),)](
        x, ids, experts.expert_map, groups, codes, scales, pairs, len(groups),
        most, group_is_expert, hidden, runs, first["COLUMNS"],
    )  # fmt: skip
    by_expert.gate_up[triton.cdiv(experts.live, first["ROWS"]), len(groups)](
        x if codes is None else codes, scales, groups, w13.weights, w13.scales, inner,
        groups.stride(0), RUNS=runs, TOP_K=top_k, **sizes, **experts.first_rows(), **first,
    )  # fmt: skip
    by_expert.down[triton.cdiv(hidden, second["ROWS"]), len(groups)](
        inner, groups, w2.weights, w2.scales, parts, groups.stride(0), **sizes, **second
    )
    by_expert.weighted_sum[triton.cdiv(hidden, _SUMMED_ROWS), tokens](
        parts, ids, experts.expert_map, shares, out, hidden, top_k, _SUMMED_ROWS, num_warps=1
    )
    return out


def _on_marlin(experts: Matrices, way: Way, x: Tensor, shares: Tensor, ids: Tensor) -> Tensor:
    def options(matrix: Matrix, tile: ProgramTile) -> dict[str, int]:
        groups = 16 * matrix.weights.shape[1] // matrix.block[1]
        own = {"GROUPS": groups, "TWINS": tile.columns // 4, "num_warps": tile.warps}
        return own | {"HIDDEN": hidden, "WIDTH": width, "TOP_K": top_k}

    w13, w2, (tokens, top_k), hidden = experts.w13, experts.w2, ids.shape, x.shape[1]
    width = 16 * w2.weights.shape[1]
    inner, out = x.new_empty((ids.numel(), width)), torch.empty_like(x)
    marlin.gate_up[8 * triton.cdiv(experts.live, 64), ids.numel()](
        x, ids, experts.expert_map, w13.weights, w13.scales, w13.zeros, inner,
        **options(w13, way.gate_up.for_unrolling(hidden)),
    )  # fmt: skip
    marlin.down[hidden // 8, tokens](
        inner, ids, experts.expert_map, shares, w2.weights, w2.scales, w2.zeros, out,
        LIVE_TWINS=4 * triton.cdiv(experts.live, 16),
        **options(w2, way.down.for_unrolling(top_k * experts.live)),
    )  # fmt: skip
    return out


_LAUNCHES = {Kernels.BY_PAIR: _by_pair, Kernels.BY_EXPERT: _by_expert, Kernels.MARLIN: _on_marlin}


def run(experts: Matrices, way: Way, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    """This rank's share of the routed output."""
    if not experts.live:
        return torch.zeros_like(x)
    given = (each.contiguous() for each in (x, topk_weights, topk_ids))
    return _LAUNCHES[way.kernels](experts, way, *given)
