"""The kernels for very few tokens, on int4 weights in the order that Marlin leaves them.

Marlin cuts a matrix into tiles of 16 inputs by 64 outputs, each 128 words of 8 codes. A program
takes one *lane* of a column of tiles: 16 neighbouring words in each, which hold all of the outputs
`lane + 16 * quarter + 8 * half`. Word `4 * twin + quarter` has, for both halves, the inputs
`2 * twin + (0, 8, 1, 9)`. A thread takes the four words of one twin, and twins are numbered through
all the tiles. The axes here are the twins, the quarters and the halves.
"""

from vllm.triton_utils import tl

from moepad.load_fix.decode.triton_parts import below, jit, local_experts, silu_and_mul

_TINY = tl.constexpr(2.0**-64)


@jit
def _code_times(words: tl.tensor, PLACE: tl.constexpr, values: tl.tensor) -> tl.tensor:
    """The words' codes at that place, times the values and times _TINY. Converting a code would
    take most of the time. Masked where it stands, it is already a subnormal float."""
    shift: tl.constexpr = PLACE % 4 * 4
    bits = (words >> PLACE // 4 * 16) & (15 << shift)
    return bits.to(tl.float32, bitcast=True) * (values * (2.0 ** (149 - shift) * _TINY))


@jit
def _scales(
    scales: tl.tensor, lane: tl.tensor, wanted: tl.tensor, GROUPS: tl.constexpr
) -> tl.tensor:
    """Of the 64 from each of `scales`, those of the lane's first half and of its second."""
    if GROUPS > 1:
        own = tl.load(scales + 8 * lane + tl.arange(0, 8), wanted, 0.0).to(tl.float32)
        first, second = tl.split(tl.reshape(own, (scales.shape[0], 4, 2)))
    else:  # vLLM orders the scales of a single group in another way
        quarters = tl.arange(0, 4)
        scales += quarters // 2 * 32 + lane // 2 * 8 + quarters % 2 * 4 + lane % 2
        first = tl.load(scales, wanted, 0.0).to(tl.float32)
        second = tl.load(scales + 2, wanted, 0.0).to(tl.float32)
    return first, second


@jit
def _times(
    weights: tl.tensor, scales: tl.tensor, zeros: tl.tensor, inputs: tl.tensor, expert: tl.tensor,
    twins: tl.tensor, column: tl.tensor, lane: tl.tensor, wanted: tl.tensor, INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr, GROUPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """What those `twins` of the `column` add to the lane's outputs."""
    tiles, quarters = twins // 4, tl.arange(0, 4)
    weights += (expert.to(tl.int64) * (INPUTS // 16) + tiles) * (2 * OUTPUTS) + 128 * column
    words = tl.load(weights + 16 * lane + twins % 4 * 4 + quarters, wanted, 0)
    group = (expert * GROUPS + tiles // (INPUTS // 16 // GROUPS)) * OUTPUTS + 64 * column
    first_scale, second_scale = _scales(scales + group, lane, wanted, GROUPS)
    first_zero, second_zero = 8, 8
    if zeros is not None:
        points = tl.load(zeros + group // 8 + lane, wanted, 0) >> 4 * quarters
        first_zero, second_zero = points & 15, points >> 16 & 15
    first, second = tl.zeros(words.shape, tl.float32), tl.zeros(words.shape, tl.float32)
    input_sum = tl.zeros(twins.shape, tl.float32)
    for step in tl.static_range(4):
        own = inputs + 16 * tiles + twins % 4 * 2 + step % 2 * 8 + step // 2
        values = tl.load(own, wanted, 0.0).to(tl.float32)
        first += _code_times(words, step % 2 + step // 2 * 4, values)
        second += _code_times(words, step % 2 + step // 2 * 4 + 2, values)
        input_sum += values
    return tl.join(
        (first * (1 / _TINY) - first_zero * input_sum) * first_scale,
        (second * (1 / _TINY) - second_zero * input_sum) * second_scale,
    )


@jit
def _outputs(column: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """By quarter and half."""
    return 64 * column + lane + 16 * tl.arange(0, 4)[:, None] + 8 * tl.arange(0, 2)[None, :]


@jit
def gate_up(
    x: tl.tensor, ids: tl.tensor, expert_map: tl.tensor, weights: tl.tensor, scales: tl.tensor,
    zeros: tl.tensor, inner: tl.tensor, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    TOP_K: tl.constexpr, GROUPS: tl.constexpr, TWINS: tl.constexpr,
) -> None:  # fmt: skip
    """One program gives one pair a lane of its intermediate values."""
    column, lane, pair = tl.program_id(0) // 8, tl.program_id(0) % 8, tl.program_id(1)
    expert = local_experts(ids, expert_map, pair, True)
    if expert < 0:
        return
    x += pair // TOP_K * HIDDEN
    gate, up = tl.zeros((TWINS, 4, 2), tl.float32), tl.zeros((TWINS, 4, 2), tl.float32)
    for start in tl.static_range(0, HIDDEN // 4, TWINS):
        twins = start + tl.arange(0, TWINS)[:, None]
        exists = below(twins, HIDDEN // 4, TWINS)
        gate += _times(
            weights, scales, zeros, x, expert, twins, column, lane, exists,
            HIDDEN, 2 * WIDTH, GROUPS,
        )  # fmt: skip
        up += _times(
            weights, scales, zeros, x, expert, twins, WIDTH // 64 + column, lane, exists,
            HIDDEN, 2 * WIDTH, GROUPS,
        )  # fmt: skip
    gates, ups = tl.split(tl.sum(tl.join(gate, up), 0))
    tl.store(inner + pair * WIDTH + _outputs(column, lane), silu_and_mul(gates, ups))


@jit
def down(
    inner: tl.tensor, ids: tl.tensor, expert_map: tl.tensor, shares: tl.tensor, weights: tl.tensor,
    scales: tl.tensor, zeros: tl.tensor, out: tl.tensor, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    LIVE_TWINS: tl.constexpr, TOP_K: tl.constexpr, GROUPS: tl.constexpr, TWINS: tl.constexpr,
) -> None:  # fmt: skip
    """One program gives one token a lane of its output, from the live tiles of all its experts."""
    column, lane, token = tl.program_id(0) // 8, tl.program_id(0) % 8, tl.program_id(1)
    total = tl.zeros((TWINS, 4, 2), tl.float32)
    for start in tl.static_range(0, TOP_K * LIVE_TWINS, TWINS):
        places = start + tl.arange(0, TWINS)[:, None]
        pairs = token * TOP_K + places // LIVE_TWINS
        experts = local_experts(ids, expert_map, pairs, places < TOP_K * LIVE_TWINS)
        own = _times(
            weights, scales, zeros, inner + pairs * WIDTH, experts, places % LIVE_TWINS, column,
            lane, experts >= 0, WIDTH, HIDDEN, GROUPS,
        )  # fmt: skip
        total += own * tl.load(shares + pairs, experts >= 0, 0.0)[:, :, None]
    tl.store(out + token * HIDDEN + _outputs(column, lane), tl.sum(total, 0))
