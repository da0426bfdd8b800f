"""The kernels for more tokens: an expert is read once for all its pairs, on the matrix units.

Nothing is sorted. Each program of `gate_up` finds its expert's pairs in `topk_ids`, and leaves them
in a row of `groups` for `down`: the expert, the number of pairs, and the pairs. The weights are the
left side of each product, since that side has the larger smallest tile.
"""

from vllm.triton_utils import tl, triton

from moepad.load_fix.decode.triton_parts import Jit, below, jit, local_experts, silu_and_mul

AT_ONCE = tl.constexpr(16)
"""The pairs in one product."""
_jit_for_any_count: Jit = triton.jit(do_not_specialize=["pair_count"])


@jit
def _times(
    weights: tl.tensor, scales: tl.tensor, first: tl.tensor, second: tl.tensor, inputs: tl.tensor,
    has_pair: tl.tensor, has_row: tl.tensor, HALF: tl.constexpr, LENGTH: tl.constexpr,
    ROW_STEP: tl.constexpr, SCALE_ROW_STEP: tl.constexpr, SCALE_COLUMN_STEP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """HALF rows of an expert from `first`, and as many from `second`, times the pairs' inputs."""
    both = tl.arange(0, 2 * HALF)[:, None]
    rows = tl.where(both < HALF, first, second) + both % HALF
    total = tl.zeros((2 * HALF, AT_ONCE), tl.float32)
    for start in range(0, LENGTH, COLUMNS):
        if BLOCK_COLUMNS:  # each half is in one block
            own = scales + start // BLOCK_COLUMNS * SCALE_COLUMN_STEP
            of_first = tl.load(own + first // BLOCK_ROWS * SCALE_ROW_STEP)
            of_second = tl.load(own + second // BLOCK_ROWS * SCALE_ROW_STEP)
        columns = start + tl.arange(0, COLUMNS)
        exists = below(columns, LENGTH, COLUMNS)
        tile = tl.load(weights + rows * ROW_STEP + columns, has_row & exists[None, :], 0.0)
        values = tl.load(inputs + columns[:, None], has_pair[None, :] & exists[:, None], 0.0)
        if tile.dtype != values.dtype:  # Hopper's direct way from FP8 to BF16 is far slower
            tile = tile.to(tl.float32).to(values.dtype)
        if BLOCK_COLUMNS:
            total += tl.dot(tile, values) * tl.where(both < HALF, of_first, of_second)
        else:
            total = tl.dot(tile, values, total)
    if scales is not None and not BLOCK_COLUMNS:
        total *= tl.load(scales + rows * SCALE_ROW_STEP, has_row, 0.0)
    return total


@_jit_for_any_count
def gate_up(
    x: tl.tensor, ids: tl.tensor, expert_map: tl.tensor, weights: tl.tensor, scales: tl.tensor,
    inner: tl.tensor, groups: tl.tensor, pair_count: tl.tensor, PAIRS: tl.constexpr,
    GROUP_IS_EXPERT: tl.constexpr, HIDDEN: tl.constexpr, LIVE: tl.constexpr, WIDTH: tl.constexpr,
    TOP_K: tl.constexpr, GATE: tl.constexpr, UP: tl.constexpr, EXPERT_STEP: tl.constexpr,
    ROW_STEP: tl.constexpr, SCALE_EXPERT_STEP: tl.constexpr, SCALE_ROW_STEP: tl.constexpr,
    SCALE_COLUMN_STEP: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program gives one group's pairs ROWS of their intermediate values.

    There is a group for each expert or for each pair, whichever are fewer. In the second case an
    expert's first pair has them all. PAIRS is `pair_count`, up to a power of two.
    """
    first, group = tl.program_id(0) * ROWS, tl.program_id(1)
    all_pairs = tl.arange(0, PAIRS)
    experts = local_experts(ids, expert_map, all_pairs, all_pairs < pair_count)
    if GROUP_IS_EXPERT:
        expert = group
        belongs = experts == expert
    else:
        expert = local_experts(ids, expert_map, group, True)
        belongs = (experts == expert) & (expert >= 0)
        belongs &= tl.min(tl.where(belongs, all_pairs, PAIRS)) == group
    count = tl.sum(belongs.to(tl.int32))
    places = tl.cumsum(belongs.to(tl.int32), 0) - 1
    if first == 0:
        groups += group * (2 + PAIRS)
        tl.store(groups, expert)
        tl.store(groups + 1, count)
        tl.store(groups + 2 + places, all_pairs, belongs)

    is_live = below(first + tl.arange(0, 2 * ROWS)[:, None] % ROWS, LIVE, ROWS)
    weights += expert.to(tl.int64) * EXPERT_STEP
    if scales is not None:
        scales += expert * SCALE_EXPERT_STEP
    for done in range(0, count, AT_ONCE):
        slots = done + tl.arange(0, AT_ONCE)
        in_slot = belongs[None, :] & (places[None, :] == slots[:, None])
        pairs = tl.sum(tl.where(in_slot, all_pairs[None, :], 0), 1)
        total = _times(
            weights, scales, GATE + first, UP + first,
            x + (pairs // TOP_K * HIDDEN)[None, :], slots < count, is_live, ROWS, HIDDEN,
            ROW_STEP, SCALE_ROW_STEP, SCALE_COLUMN_STEP, BLOCK_ROWS, BLOCK_COLUMNS, COLUMNS,
        )  # fmt: skip
        gate, up = tl.split(tl.permute(tl.reshape(total, (2, ROWS, AT_ONCE)), (2, 1, 0)))
        own_rows = first + tl.arange(0, ROWS)[None, :]
        wanted = (slots < count)[:, None] & below(own_rows, LIVE, ROWS)
        tl.store(inner + pairs[:, None] * WIDTH + own_rows, silu_and_mul(gate, up), wanted)


@jit
def down(
    inner: tl.tensor, groups: tl.tensor, weights: tl.tensor, scales: tl.tensor, parts: tl.tensor,
    PAIRS: tl.constexpr, HIDDEN: tl.constexpr, LIVE: tl.constexpr, WIDTH: tl.constexpr,
    EXPERT_STEP: tl.constexpr, ROW_STEP: tl.constexpr, SCALE_EXPERT_STEP: tl.constexpr,
    SCALE_ROW_STEP: tl.constexpr, SCALE_COLUMN_STEP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program gives one group's pairs ROWS of their outputs."""
    groups += tl.program_id(1) * (2 + PAIRS)
    expert, count = tl.load(groups), tl.load(groups + 1)
    slots = tl.arange(0, AT_ONCE)
    pairs = tl.load(groups + 2 + slots)  # before the count is known, which saves a wait
    first = tl.program_id(0) * ROWS
    rows = first + tl.arange(0, ROWS)
    has_row = below(rows, HIDDEN, ROWS)
    second = tl.where(first + ROWS // 2 < HIDDEN, first + ROWS // 2, first)
    weights += expert.to(tl.int64) * EXPERT_STEP
    if scales is not None:
        scales += expert * SCALE_EXPERT_STEP
    for _ in range(0, count, AT_ONCE):
        total = _times(
            weights, scales, first, second,
            inner + (pairs * WIDTH)[None, :], slots < count, has_row[:, None], ROWS // 2, LIVE,
            ROW_STEP, SCALE_ROW_STEP, SCALE_COLUMN_STEP, BLOCK_ROWS, BLOCK_COLUMNS, COLUMNS,
        )  # fmt: skip
        wanted = has_row[:, None] & (slots < count)[None, :]
        tl.store(parts + pairs[None, :] * HIDDEN + rows[:, None], total, wanted)
        slots += AT_ONCE
        pairs = tl.load(groups + 2 + slots, slots < count, 0)


@jit
def weighted_sum(
    parts: tl.tensor, ids: tl.tensor, expert_map: tl.tensor, shares: tl.tensor, out: tl.tensor,
    HIDDEN: tl.constexpr, TOP_K: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program gives one token ROWS of its output. Atomic sums would differ from run to run."""
    token, slots = tl.program_id(1), tl.arange(0, SLOTS)[:, None]
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    pairs, has_row = token * TOP_K + slots, below(rows, HIDDEN, ROWS)
    values = tl.load(parts + pairs * HIDDEN + rows[None, :], (slots < TOP_K) & has_row[None, :])
    values = values.to(tl.float32) * tl.load(shares + pairs, slots < TOP_K)
    is_here = local_experts(ids, expert_map, pairs, slots < TOP_K) >= 0
    tl.store(out + token * HIDDEN + rows, tl.sum(tl.where(is_here, values, 0.0), 0), has_row)
