"""The kernels for more tokens: an expert is read once for all its pairs, on the matrix units.

Nothing is sorted. A *group* is a row of integers: an expert, the number of its pairs, and those
pairs. The weights are the left side of each product, since that side has the larger smallest tile.
Beside FP8 weights the inputs are FP8 too, as in vLLM's kernel: converting the weights is too slow.
"""

from vllm.triton_utils import tl, triton

from moepad.load_fix.decode.triton_parts import Jit, below, jit, local_experts, silu_and_mul

AT_ONCE = tl.constexpr(16)
"""The pairs in one product."""
_jit_for_any_count: Jit = triton.jit(do_not_specialize=["pair_count", "group_count"])


@jit
def _in_fp8(values: tl.tensor, AXIS: tl.constexpr, FP8: tl.constexpr) -> tl.tensor:
    """The codes, and a scale for each run along the axis. Both vendors' FP8 reaches 240."""
    values = values.to(tl.float32)
    scales = tl.maximum(tl.max(tl.abs(values), AXIS, keep_dims=True), 1e-30) * (1 / 224)
    return (values * (1 / scales)).to(FP8), scales


@_jit_for_any_count
def prepare(
    x: tl.tensor, ids: tl.tensor, expert_map: tl.tensor, groups: tl.tensor, codes: tl.tensor,
    code_scales: tl.tensor, pair_count: tl.tensor, group_count: tl.tensor, PAIRS: tl.constexpr,
    GROUP_IS_EXPERT: tl.constexpr, HIDDEN: tl.constexpr, RUNS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs each write a group. Any others each put a token in FP8.

    There is a group for each expert or for each pair, whichever are fewer. In the second case an
    expert's first pair has them all. PAIRS is at least `pair_count`, and a token has at most RUNS
    runs of COLUMNS. Both are powers of two.
    """
    group = tl.program_id(0)
    if group < group_count:
        pairs = tl.arange(0, PAIRS)
        experts = local_experts(ids, expert_map, pairs, pairs < pair_count)
        if GROUP_IS_EXPERT:
            expert = group
            belongs = experts == expert
        else:
            expert = local_experts(ids, expert_map, group, True)
            belongs = (experts == expert) & (expert >= 0)
            belongs &= tl.min(tl.where(belongs, pairs, PAIRS)) == group
        own = groups + group * (2 + PAIRS)
        tl.store(own, expert)
        tl.store(own + 1, tl.sum(belongs.to(tl.int32)))
        tl.store(own + 1 + tl.cumsum(belongs.to(tl.int32), 0), pairs, belongs)
    elif codes is not None:
        token, runs = group - group_count, tl.arange(0, RUNS)[:, None]
        columns = runs * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x + token * HIDDEN + columns, columns < HIDDEN, 0.0)
        in_fp8, scales = _in_fp8(values, 1, codes.dtype.element_ty)
        tl.store(codes + token * HIDDEN + columns, in_fp8, columns < HIDDEN)
        tl.store(code_scales + token * RUNS + runs, scales)


@jit
def _times(
    weights: tl.tensor, scales: tl.tensor, first: tl.tensor, second: tl.tensor, inputs: tl.tensor,
    input_scales: tl.tensor, has_pair: tl.tensor, has_row: tl.tensor, HALF: tl.constexpr,
    LENGTH: tl.constexpr, ROW_STEP: tl.constexpr, SCALE_ROW_STEP: tl.constexpr,
    SCALE_COLUMN_STEP: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """HALF rows of an expert from `first`, and as many from `second`, times the pairs' inputs."""
    both = tl.arange(0, 2 * HALF)[:, None]
    rows = tl.where(both < HALF, first, second) + both % HALF
    total = tl.zeros((2 * HALF, AT_ONCE), tl.float32)
    for start in range(0, LENGTH, COLUMNS):
        factor = 1.0
        if BLOCK_COLUMNS:  # each half is in one block
            own = scales + start // BLOCK_COLUMNS * SCALE_COLUMN_STEP
            of_first = tl.load(own + first // BLOCK_ROWS * SCALE_ROW_STEP)
            of_second = tl.load(own + second // BLOCK_ROWS * SCALE_ROW_STEP)
            factor = tl.where(both < HALF, of_first, of_second)
        columns = start + tl.arange(0, COLUMNS)
        exists = below(columns, LENGTH, COLUMNS)
        tile = tl.load(weights + rows * ROW_STEP + columns, has_row & exists[None, :], 0.0)
        values = tl.load(inputs + columns[:, None], has_pair & exists[:, None], 0.0)
        if scales is None:
            total = tl.dot(tile, values, total)
        elif input_scales is not None:
            of_inputs = tl.load(input_scales + start // COLUMNS, has_pair, 0.0)
            total += tl.dot(tile, values) * factor * of_inputs
        else:
            codes, of_inputs = _in_fp8(values, 0, tile.dtype)
            total += tl.dot(tile, codes) * factor * of_inputs
    if scales is not None and not BLOCK_COLUMNS:
        total *= tl.load(scales + rows * SCALE_ROW_STEP, has_row, 0.0)
    return total


@jit
def gate_up(
    x: tl.tensor, x_scales: tl.tensor, groups: tl.tensor, weights: tl.tensor, scales: tl.tensor,
    inner: tl.tensor, group_step: tl.tensor, RUNS: tl.constexpr, HIDDEN: tl.constexpr,
    LIVE: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, GATE: tl.constexpr,
    UP: tl.constexpr, EXPERT_STEP: tl.constexpr, ROW_STEP: tl.constexpr,
    SCALE_EXPERT_STEP: tl.constexpr, SCALE_ROW_STEP: tl.constexpr, SCALE_COLUMN_STEP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program gives one group's pairs ROWS of their intermediate values."""
    groups += tl.program_id(1) * group_step
    expert, count = tl.load(groups), tl.load(groups + 1)
    slots = tl.arange(0, AT_ONCE)[None, :]
    pairs = tl.load(groups + 2 + slots)  # before the count is known, which saves a wait
    first = tl.program_id(0) * ROWS
    rows = first + tl.arange(0, ROWS)[:, None]
    is_live = below(first + tl.arange(0, 2 * ROWS)[:, None] % ROWS, LIVE, ROWS)
    weights += expert.to(tl.int64) * EXPERT_STEP
    if scales is not None:
        scales += expert * SCALE_EXPERT_STEP
    for _ in range(0, count, AT_ONCE):
        tokens, own_scales = pairs // TOP_K, x_scales
        if x_scales is not None:
            own_scales = x_scales + tokens * RUNS
        total = _times(
            weights, scales, GATE + first, UP + first, x + tokens * HIDDEN, own_scales,
            slots < count, is_live, ROWS, HIDDEN,
            ROW_STEP, SCALE_ROW_STEP, SCALE_COLUMN_STEP, BLOCK_ROWS, BLOCK_COLUMNS, COLUMNS,
        )  # fmt: skip
        gate, up = tl.split(tl.permute(tl.reshape(total, (2, ROWS, AT_ONCE)), (1, 2, 0)))
        wanted = (slots < count) & below(rows, LIVE, ROWS)
        tl.store(inner + pairs * WIDTH + rows, silu_and_mul(gate, up), wanted)
        slots += AT_ONCE
        pairs = tl.load(groups + 2 + slots, slots < count, 0)


@jit
def down(
    inner: tl.tensor, groups: tl.tensor, weights: tl.tensor, scales: tl.tensor, parts: tl.tensor,
    group_step: tl.tensor, HIDDEN: tl.constexpr, LIVE: tl.constexpr, WIDTH: tl.constexpr,
    EXPERT_STEP: tl.constexpr, ROW_STEP: tl.constexpr, SCALE_EXPERT_STEP: tl.constexpr,
    SCALE_ROW_STEP: tl.constexpr, SCALE_COLUMN_STEP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program gives one group's pairs ROWS of their outputs."""
    groups += tl.program_id(1) * group_step
    expert, count = tl.load(groups), tl.load(groups + 1)
    slots = tl.arange(0, AT_ONCE)[None, :]
    pairs = tl.load(groups + 2 + slots)
    first = tl.program_id(0) * ROWS
    rows = first + tl.arange(0, ROWS)[:, None]
    has_row = below(rows, HIDDEN, ROWS)
    second = tl.where(first + ROWS // 2 < HIDDEN, first + ROWS // 2, first)
    weights += expert.to(tl.int64) * EXPERT_STEP
    if scales is not None:
        scales += expert * SCALE_EXPERT_STEP
    for _ in range(0, count, AT_ONCE):
        total = _times(
            weights, scales, first, second, inner + pairs * WIDTH, None,
            slots < count, has_row, ROWS // 2, LIVE,
            ROW_STEP, SCALE_ROW_STEP, SCALE_COLUMN_STEP, BLOCK_ROWS, BLOCK_COLUMNS, COLUMNS,
        )  # fmt: skip
        tl.store(parts + pairs * HIDDEN + rows, total, has_row & (slots < count))
        slots += AT_ONCE
        pairs = tl.load(groups + 2 + slots, slots < count, 0)


@jit
def weighted_sum(
    parts: tl.tensor, ids: tl.tensor, expert_map: tl.tensor, shares: tl.tensor, out: tl.tensor,
    HIDDEN: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program gives one token ROWS of its output. Atomic sums would differ from run to run."""
    token, rows = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    has_row, total = below(rows, HIDDEN, ROWS), tl.zeros((ROWS,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        part = tl.load(parts + pair * HIDDEN + rows, has_row).to(tl.float32)
        part *= tl.load(shares + pair)
        total += tl.where(local_experts(ids, expert_map, pair, True) >= 0, part, 0.0)
    tl.store(out + token * HIDDEN + rows, total, has_row)
