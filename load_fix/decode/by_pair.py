"""The kernels for very few tokens: each pair reads its expert by itself, without matrix units."""

from vllm.triton_utils import tl

from moepad.load_fix.decode.triton_parts import (
    below,
    jit,
    local_experts,
    silu_and_mul,
    wait_for_inputs,
)


@jit
def _load_weights(rows: tl.tensor, columns: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """In runs of 8, so that a thread has the same columns of 8-bit weights and of 16-bit inputs."""
    places = tl.max_contiguous(rows + columns, (1, 8) if len(rows.shape) == 2 else (1, 1, 8))
    return tl.load(places, wanted, 0.0).to(tl.float32)


@jit
def gate_up(
    x: tl.tensor, ids: tl.tensor, expert_map: tl.tensor, weights: tl.tensor, scales: tl.tensor,
    inner: tl.tensor, HIDDEN: tl.constexpr, LIVE: tl.constexpr, WIDTH: tl.constexpr,
    TOP_K: tl.constexpr, GATE: tl.constexpr, UP: tl.constexpr, EXPERT_STEP: tl.constexpr,
    ROW_STEP: tl.constexpr, SCALE_EXPERT_STEP: tl.constexpr, SCALE_ROW_STEP: tl.constexpr,
    SCALE_COLUMN_STEP: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program gives one pair ROWS of its intermediate values."""
    wait_for_inputs(EARLY)
    first, pair = tl.program_id(0) * ROWS, tl.program_id(1)
    expert = local_experts(ids, expert_map, pair, True)
    if expert < 0:
        return
    rows = first + tl.arange(0, ROWS)
    is_live = below(rows, LIVE, ROWS)
    weights += expert.to(tl.int64) * EXPERT_STEP + rows[:, None] * ROW_STEP
    if scales is not None:
        scales += expert * SCALE_EXPERT_STEP
    gate, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.static_range(0, HIDDEN, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        exists = below(columns, HIDDEN, COLUMNS)
        wanted = is_live[:, None] & exists
        gate_weights = _load_weights(weights + GATE * ROW_STEP, columns, wanted)
        up_weights = _load_weights(weights + UP * ROW_STEP, columns, wanted)
        for_gate = tl.load(x + pair // TOP_K * HIDDEN + columns, exists, 0.0).to(tl.float32)
        for_up = for_gate
        if BLOCK_COLUMNS:  # all ROWS are in one block, so the token takes the scales
            own = scales + columns // BLOCK_COLUMNS * SCALE_COLUMN_STEP
            for_gate *= tl.load(own + (GATE + first) // BLOCK_ROWS * SCALE_ROW_STEP, exists, 0.0)
            for_up *= tl.load(own + (UP + first) // BLOCK_ROWS * SCALE_ROW_STEP, exists, 0.0)
        gate += gate_weights * for_gate
        up += up_weights * for_up
    gates, ups = tl.sum(gate, 1), tl.sum(up, 1)
    if scales is not None and not BLOCK_COLUMNS:
        gates *= tl.load(scales + (GATE + rows) * SCALE_ROW_STEP, is_live, 0.0)
        ups *= tl.load(scales + (UP + rows) * SCALE_ROW_STEP, is_live, 0.0)
    tl.store(inner + pair * WIDTH + rows, silu_and_mul(gates, ups), is_live)


@jit
def down(
    inner: tl.tensor, ids: tl.tensor, expert_map: tl.tensor, shares: tl.tensor, weights: tl.tensor,
    scales: tl.tensor, out: tl.tensor, HIDDEN: tl.constexpr, LIVE: tl.constexpr,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, SLOTS: tl.constexpr, EXPERT_STEP: tl.constexpr,
    ROW_STEP: tl.constexpr, SCALE_EXPERT_STEP: tl.constexpr, SCALE_ROW_STEP: tl.constexpr,
    SCALE_COLUMN_STEP: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program gives one token ROWS of its output, summed over its experts. The tiles' axes
    are the rows, the token's experts and the columns. SLOTS is TOP_K, up to a power of two."""
    wait_for_inputs(EARLY)
    first, token = tl.program_id(0) * ROWS, tl.program_id(1)
    slots = tl.arange(0, SLOTS)[None, :, None]
    pairs = token * TOP_K + slots
    experts = local_experts(ids, expert_map, pairs, slots < TOP_K)
    is_here = experts >= 0
    share = tl.load(shares + pairs, is_here, 0.0).to(tl.float32)
    rows = first + tl.arange(0, ROWS)[:, None, None]
    has_row = is_here & below(rows, HIDDEN, ROWS)
    weights += experts.to(tl.int64) * EXPERT_STEP + rows * ROW_STEP
    if scales is not None:
        scales += experts * SCALE_EXPERT_STEP
    total = tl.zeros((ROWS, SLOTS, COLUMNS), tl.float32)
    for start in tl.static_range(0, LIVE, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, None, :]
        is_live = below(columns, LIVE, COLUMNS)
        tile = _load_weights(weights, columns, has_row & is_live)
        values = tl.load(inner + pairs * WIDTH + columns, is_here & is_live, 0.0)
        values = values.to(tl.float32) * share
        if BLOCK_COLUMNS:
            own = scales + first // BLOCK_ROWS * SCALE_ROW_STEP
            own += columns // BLOCK_COLUMNS * SCALE_COLUMN_STEP
            values *= tl.load(own, is_here & is_live, 0.0)
        total += tile * values
    if scales is not None and not BLOCK_COLUMNS:
        total *= tl.load(scales + rows * SCALE_ROW_STEP, has_row, 0.0)
    own_rows = first + tl.arange(0, ROWS)
    summed = tl.sum(tl.reshape(total, (ROWS, SLOTS * COLUMNS)), 1)
    tl.store(out + token * HIDDEN + own_rows, summed, below(own_rows, HIDDEN, ROWS))
