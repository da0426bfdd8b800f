"""The arithmetic of `align-shards`: whole groups for each rank, then zeros up to the kernel's
tile."""

from enum import Enum
from math import lcm

from moepad.shared.padding import Sharding, round_up, shard

TILE = 64
"""Every kernel takes this or twice this, in the intermediate size."""
HIDDEN_TILE = 128
CK_SIZES = (64, 192)
"""AITER's CK kernels tile by 128, but also have these two."""
MOST_GROWTH = 1.6
"""Up to how many times the columns the faster kernel still wins. docs/cost.md measures it."""


class Align(Enum):
    """The values of VLLM_MOEPAD_ALIGN."""

    NEEDED = "needed"
    FAST = "fast"


class Widths(Enum):
    """The values of VLLM_MOEPAD_WIDTHS."""

    AUTO = "auto"
    """`own`, but for saved tensors whatever they were saved with."""
    OWN = "own"
    EQUAL = "equal"


def deal(logical: int, ranks: int, rank: int, group: int) -> range:
    """The checkpoint's columns that `rank` holds: whole groups, as evenly as they go.

    The last group may be partial, and with more ranks than groups the last ranks hold nothing.
    """
    whole = shard(round_up(logical, group), ranks, rank, Sharding.BALANCED, group)
    return range(min(whole.start, logical), min(whole.stop, logical))


def aligned_width(logical: int, ranks: int, group: int, tile: int = TILE, seat: int = 0) -> int:
    """What the rank in `seat` needs: most in seat 0, and one tile even if it is empty."""
    return round_up(len(deal(logical, ranks, seat, group)) or 1, lcm(group, tile))


def seat_of(rank: int, layer: int, logical: int, ranks: int, group: int) -> int:
    """Whose share `rank` takes in the `layer`th aligned layer: the fuller seats go round."""
    spare = -(-logical // group) % ranks
    return (rank - layer * spare) % ranks


def marlin_tile(hidden: int) -> int:
    """Marlin needs 64 on both sides of a matrix, and 128 on one of them."""
    return TILE if hidden % HIDDEN_TILE == 0 else 2 * TILE


def pays_for_speed(shard: int, width: int) -> bool:
    return width <= shard * MOST_GROWTH


def refined_blocks_overrun(hidden: int, logical: int, ranks: int, fine: int, times: int) -> bool:
    """Whether FP8 scales, each repeated `times` over blocks of `fine`, outnumber a rank's
    blocks."""
    block = fine * times
    scales = round_up(logical, block) // fine // ranks
    return times > 1 and (hidden % block != 0 or scales != logical // ranks // fine)


def working_ranks(logical: int, multiple: int) -> list[int]:
    """The numbers of equal shards, up to 64, that are each a multiple of `multiple`."""
    return [ranks for ranks in range(1, 65) if logical % (ranks * multiple) == 0]
