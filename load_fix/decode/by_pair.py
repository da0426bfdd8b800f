"""The kernels for very few tokens: each pair reads its expert by itself, without matrix units.

A thread takes a *run* of 8 neighbouring columns in each of its program's rows, and keeps only the
run's sum. That leaves registers for many loads at once.
"""

from vllm.triton_utils import tl

from moepad.load_fix.decode.triton_parts import below, jit, local_experts, silu_and_mul

_RUN = tl.constexpr(8)


@jit
def _times(
    weights: tl.tensor, scales: tl.tensor, values: tl.tensor, first: tl.tensor, starts: tl.tensor,
    row_count: tl.tensor, has_run: tl.tensor, is_live: tl.tensor, ROW_STEP: tl.constexpr,
    SCALE_ROW_STEP: tl.constexpr, SCALE_COLUMN_STEP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """ROWS rows from `first` times the `values`, by run and row. The runs' columns begin at
    `starts`, and each run may have weights and scales of its own."""
    sums = tl.zeros((starts.shape[0], ROWS), tl.float32)
    # Row by row: Triton's releases spread a load of three axes over the threads in different ways.
    for row in tl.static_range(ROWS):
        wanted = has_run & (row < row_count)
        places = weights + (first + row) * ROW_STEP + starts + tl.arange(0, _RUN)
        tile = tl.load(places, wanted & is_live, 0.0).to(tl.float32)
        own = tl.sum(tile * values, 1, keep_dims=True)
        if scales is not None and not BLOCK_COLUMNS:
            own *= tl.load(scales + (first + row) * SCALE_ROW_STEP + 0 * starts, wanted, 0.0)
        sums = tl.where(tl.arange(0, ROWS) == row, own, sums)
    if BLOCK_COLUMNS:  # all ROWS are in one block
        block = first // BLOCK_ROWS * SCALE_ROW_STEP + starts // BLOCK_COLUMNS * SCALE_COLUMN_STEP
        sums *= tl.load(scales + block, has_run, 0.0)
    return sums


@jit
def gate_up(
    x: tl.tensor, ids: tl.tensor, expert_map: tl.tensor, weights: tl.tensor, scales: tl.tensor,
    inner: tl.tensor, HIDDEN: tl.constexpr, LIVE: tl.constexpr, WIDTH: tl.constexpr,
    TOP_K: tl.constexpr, GATE: tl.constexpr, UP: tl.constexpr, EXPERT_STEP: tl.constexpr,
    ROW_STEP: tl.constexpr, SCALE_EXPERT_STEP: tl.constexpr, SCALE_ROW_STEP: tl.constexpr,
    SCALE_COLUMN_STEP: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program gives one pair ROWS of its intermediate values."""
    first, pair = tl.program_id(0) * ROWS, tl.program_id(1)
    expert = local_experts(ids, expert_map, pair, True)
    if expert < 0:
        return
    row_count = ROWS if LIVE % ROWS == 0 else LIVE - first
    weights += expert.to(tl.int64) * EXPERT_STEP
    if scales is not None:
        scales += expert * SCALE_EXPERT_STEP
    gate = tl.zeros((COLUMNS // _RUN, ROWS), tl.float32)
    up = tl.zeros_like(gate)
    for start in tl.static_range(0, HIDDEN, COLUMNS):
        starts = start + _RUN * tl.arange(0, COLUMNS // _RUN)[:, None]
        columns = starts + tl.arange(0, _RUN)
        has_run, is_live = below(starts, HIDDEN, COLUMNS), below(columns, HIDDEN, _RUN.value)
        values = tl.load(x + pair // TOP_K * HIDDEN + columns, has_run & is_live, 0.0)
        values = values.to(tl.float32)
        gate += _times(
            weights, scales, values, GATE + first, starts, row_count, has_run, is_live,
            ROW_STEP, SCALE_ROW_STEP, SCALE_COLUMN_STEP, BLOCK_ROWS, BLOCK_COLUMNS, ROWS,
        )  # fmt: skip
        up += _times(
            weights, scales, values, UP + first, starts, row_count, has_run, is_live,
            ROW_STEP, SCALE_ROW_STEP, SCALE_COLUMN_STEP, BLOCK_ROWS, BLOCK_COLUMNS, ROWS,
        )  # fmt: skip
    gates, ups = tl.split(tl.sum(tl.join(gate, up), 0))
    rows = tl.arange(0, ROWS)
    tl.store(inner + pair * WIDTH + first + rows, silu_and_mul(gates, ups), rows < row_count)


@jit
def down(
    inner: tl.tensor, ids: tl.tensor, expert_map: tl.tensor, shares: tl.tensor, weights: tl.tensor,
    scales: tl.tensor, out: tl.tensor, HIDDEN: tl.constexpr, LIVE: tl.constexpr,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, EXPERT_STEP: tl.constexpr, ROW_STEP: tl.constexpr,
    SCALE_EXPERT_STEP: tl.constexpr, SCALE_ROW_STEP: tl.constexpr, SCALE_COLUMN_STEP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program gives one token ROWS of its output. The live runs of all the token's experts
    are taken as one long row."""
    first, token = tl.program_id(0) * ROWS, tl.program_id(1)
    row_count = ROWS if HIDDEN % ROWS == 0 else HIDDEN - first
    EACH: tl.constexpr = (LIVE + _RUN - 1) // _RUN
    total = tl.zeros((COLUMNS // _RUN, ROWS), tl.float32)
    for start in tl.static_range(0, TOP_K * EACH, COLUMNS // _RUN):
        runs = start + tl.arange(0, COLUMNS // _RUN)[:, None]
        pairs, starts = token * TOP_K + runs // EACH, runs % EACH * _RUN
        experts = local_experts(ids, expert_map, pairs, runs < TOP_K * EACH)
        columns = starts + tl.arange(0, _RUN)
        has_run, is_live = experts >= 0, below(columns, LIVE, _RUN.value)
        values = tl.load(inner + pairs * WIDTH + columns, has_run & is_live, 0.0).to(tl.float32)
        own_scales = scales
        if scales is not None:
            own_scales = scales + experts * SCALE_EXPERT_STEP
        total += tl.load(shares + pairs, has_run, 0.0) * _times(
            weights + experts.to(tl.int64) * EXPERT_STEP, own_scales, values, first, starts,
            row_count, has_run, is_live,
            ROW_STEP, SCALE_ROW_STEP, SCALE_COLUMN_STEP, BLOCK_ROWS, BLOCK_COLUMNS, ROWS,
        )  # fmt: skip
    rows = tl.arange(0, ROWS)
    tl.store(out + token * HIDDEN + first + rows, tl.sum(total, 0), rows < row_count)
