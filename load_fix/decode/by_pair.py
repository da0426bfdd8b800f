"""The kernels for very few tokens: each pair reads its expert by itself, without matrix units."""

from vllm.triton_utils import tl

from moepad.load_fix.decode.triton_parts import below, jit, local_experts, silu_and_mul


@jit
def _load_weights(rows: tl.tensor, columns: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """In runs of 8, so that a thread has the same columns of 8-bit weights and of 16-bit inputs."""
    places = tl.max_contiguous(rows + columns, (1, 8) if len(rows.shape) == 2 else (1, 1, 8))
    return tl.load(places, wanted, 0.0).to(tl.float32)


@jit
def _block_scales(
    scales: tl.tensor, wanted: tl.tensor, start: tl.tensor, END: tl.constexpr, STEP: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A row of COLUMNS from `start` for each of `scales`. If each column loaded its own, Triton
    3.6 would move all the weights through shared memory."""
    run: tl.constexpr = min(BLOCK_COLUMNS, COLUMNS)
    firsts = start + run * tl.arange(0, COLUMNS // run)[None, :, None]
    places = scales[:, None, None] + firsts // BLOCK_COLUMNS * STEP
    own = tl.load(places, wanted[:, None, None] & below(firsts, END, COLUMNS), 0.0)
    return tl.reshape(own + tl.zeros((1, 1, run), tl.float32), (scales.shape[0], COLUMNS))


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
            own, one = scales + tl.zeros((1,), tl.int32), tl.full((1,), True, tl.int1)
            for_gate *= _block_scales(
                own + (GATE + first) // BLOCK_ROWS * SCALE_ROW_STEP, one, start,
                HIDDEN, SCALE_COLUMN_STEP, BLOCK_COLUMNS, COLUMNS,
            )  # fmt: skip
            for_up *= _block_scales(
                own + (UP + first) // BLOCK_ROWS * SCALE_ROW_STEP, one, start,
                HIDDEN, SCALE_COLUMN_STEP, BLOCK_COLUMNS, COLUMNS,
            )  # fmt: skip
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
) -> None:  # fmt: skip
    """One program gives one token ROWS of its output, summed over its experts. The tiles' axes
    are the rows, the token's experts and the columns. SLOTS is TOP_K, up to a power of two."""
    first, token = tl.program_id(0) * ROWS, tl.program_id(1)
    slots = tl.arange(0, SLOTS)
    pairs = token * TOP_K + slots
    experts = local_experts(ids, expert_map, pairs, slots < TOP_K)
    is_here = (experts >= 0)[:, None]
    share = tl.load(shares + pairs[:, None], is_here, 0.0).to(tl.float32)
    rows = first + tl.arange(0, ROWS)[:, None, None]
    has_row = is_here & below(rows, HIDDEN, ROWS)
    weights += experts.to(tl.int64)[:, None] * EXPERT_STEP + rows * ROW_STEP
    if scales is not None:
        scales += experts * SCALE_EXPERT_STEP
    total = tl.zeros((ROWS, SLOTS, COLUMNS), tl.float32)
    for start in range(0, LIVE, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        is_live = below(columns, LIVE, COLUMNS)
        tile = _load_weights(weights, columns, has_row & is_live)
        values = tl.load(inner + pairs[:, None] * WIDTH + columns, is_here & is_live, 0.0)
        values = values.to(tl.float32) * share
        if BLOCK_COLUMNS:
            values *= _block_scales(
                scales + first // BLOCK_ROWS * SCALE_ROW_STEP, experts >= 0, start,
                LIVE, SCALE_COLUMN_STEP, BLOCK_COLUMNS, COLUMNS,
            )  # fmt: skip
        total += tile * values
    if scales is not None and not BLOCK_COLUMNS:
        total *= tl.load(scales[:, None] + rows * SCALE_ROW_STEP, has_row, 0.0)
    own_rows = first + tl.arange(0, ROWS)
    summed = tl.sum(tl.reshape(total, (ROWS, SLOTS * COLUMNS)), 1)
    tl.store(out + token * HIDDEN + own_rows, summed, below(own_rows, HIDDEN, ROWS))
