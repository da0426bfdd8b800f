"""The kernels for very few tokens, on int4 weights in the order that Marlin leaves them.

Marlin cuts a matrix into tiles of 16 inputs by 64 outputs, each 128 words of 8 codes. A program
takes one *lane* of a column of tiles: 16 neighbouring words in each, which hold all of the outputs
`lane + 16 * quarter + 8 * half`. Word `4 * twin + quarter` has, for both halves, the inputs
`2 * twin + (0, 8, 1, 9)`. The axes here are the tiles, the twins and the quarters.
"""

from vllm.triton_utils import tl

from moepad.load_fix.decode.triton_parts import below, jit, local_experts, silu_and_mul


@jit
def _nibble(words: tl.tensor, place: tl.tensor) -> tl.tensor:
    """As a float, plus 2**23, which takes no conversion."""
    return ((words >> 4 * place) & 15 | 0x4B000000).to(tl.float32, bitcast=True)


@jit
def _times(
    weights: tl.tensor, scales: tl.tensor, zeros: tl.tensor, inputs: tl.tensor, expert: tl.tensor,
    tiles: tl.tensor, column: tl.tensor, lane: tl.tensor, wanted: tl.tensor, INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr, GROUPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """What those `tiles` of the `column` add to the first half's outputs, and to the second's."""
    twins, quarters = tl.arange(0, 4)[None, :, None], tl.arange(0, 4)[None, None, :]
    weights += (expert.to(tl.int64) * (INPUTS // 16) + tiles) * (2 * OUTPUTS) + 128 * column
    words = tl.load(weights + 16 * lane + 4 * twins + quarters, wanted, 0)
    group = (expert * GROUPS + tiles // (INPUTS // 16 // GROUPS)) * OUTPUTS + 64 * column
    if GROUPS > 1:
        scales += group + 8 * lane + 2 * quarters
    else:  # vLLM orders the scales of a single group in another way
        scales += group + quarters // 2 * 32 + lane // 2 * 8 + quarters % 2 * 4 + lane % 2
    first_scale = tl.load(scales, wanted, 0.0).to(tl.float32)
    second_scale = tl.load(scales + (1 if GROUPS > 1 else 2), wanted, 0.0).to(tl.float32)
    first_zero, second_zero = 2.0**23 + 8, 2.0**23 + 8
    if zeros is not None:
        points = tl.load(zeros + group // 8 + lane, wanted, 0)
        first_zero, second_zero = _nibble(points, quarters), _nibble(points, quarters + 4)
    first, second = tl.zeros(words.shape, tl.float32), tl.zeros(words.shape, tl.float32)
    for step in tl.static_range(4):
        own = inputs + 16 * tiles + 2 * twins + step % 2 * 8 + step // 2
        values = tl.load(own, wanted, 0.0).to(tl.float32)
        first += (_nibble(words, step % 2 + step // 2 * 4) - first_zero) * values
        second += (_nibble(words, step % 2 + step // 2 * 4 + 2) - second_zero) * values
    return tl.join(first * first_scale, second * second_scale)


@jit
def _outputs(column: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """By quarter and half."""
    return 64 * column + lane + 16 * tl.arange(0, 4)[:, None] + 8 * tl.arange(0, 2)[None, :]


@jit
def _summed(total: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(total, (total.shape[0] * 4, 4, 2)), 0)


@jit
def gate_up(
    x: tl.tensor, ids: tl.tensor, expert_map: tl.tensor, weights: tl.tensor, scales: tl.tensor,
    zeros: tl.tensor, inner: tl.tensor, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    TOP_K: tl.constexpr, GROUPS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """One program gives one pair a lane of its intermediate values."""
    column, lane, pair = tl.program_id(0) // 8, tl.program_id(0) % 8, tl.program_id(1)
    expert = local_experts(ids, expert_map, pair, True)
    if expert < 0:
        return
    x += pair // TOP_K * HIDDEN
    gate, up = tl.zeros((TILES, 4, 4, 2), tl.float32), tl.zeros((TILES, 4, 4, 2), tl.float32)
    for start in range(0, HIDDEN // 16, TILES):
        tiles = start + tl.arange(0, TILES)[:, None, None]
        exists = below(tiles, HIDDEN // 16, TILES)
        gate += _times(
            weights, scales, zeros, x, expert, tiles, column, lane, exists,
            HIDDEN, 2 * WIDTH, GROUPS,
        )  # fmt: skip
        up += _times(
            weights, scales, zeros, x, expert, tiles, WIDTH // 64 + column, lane, exists,
            HIDDEN, 2 * WIDTH, GROUPS,
        )  # fmt: skip
    own = inner + pair * WIDTH + _outputs(column, lane)
    tl.store(own, silu_and_mul(_summed(gate), _summed(up)))


@jit
def down(
    inner: tl.tensor, ids: tl.tensor, expert_map: tl.tensor, shares: tl.tensor, weights: tl.tensor,
    scales: tl.tensor, zeros: tl.tensor, out: tl.tensor, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    LIVE_TILES: tl.constexpr, TOP_K: tl.constexpr, GROUPS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """One program gives one token a lane of its output, from the live tiles of all its experts."""
    column, lane, token = tl.program_id(0) // 8, tl.program_id(0) % 8, tl.program_id(1)
    total = tl.zeros((TILES, 4, 4, 2), tl.float32)
    for start in range(0, TOP_K * LIVE_TILES, TILES):
        places = start + tl.arange(0, TILES)[:, None, None]
        pairs = token * TOP_K + places // LIVE_TILES
        experts = local_experts(ids, expert_map, pairs, places < TOP_K * LIVE_TILES)
        own = _times(
            weights, scales, zeros, inner + pairs * WIDTH, experts, places % LIVE_TILES, column,
            lane, experts >= 0, WIDTH, HIDDEN, GROUPS,
        )  # fmt: skip
        total += own * tl.load(shares + pairs, experts >= 0, 0.0)[:, :, :, None]
    tl.store(out + token * HIDDEN + _outputs(column, lane), _summed(total))
