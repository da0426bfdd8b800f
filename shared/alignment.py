"""The released names of what is now in `plan`, `kernels` and `settings`."""

from moepad.shared.kernels import CK_SIZES as CK_SIZES
from moepad.shared.plan import HIDDEN_TILE, MOST_GROWTH, TILE, columns_of, padded_width
from moepad.shared.plan import refined_blocks_overrun as refined_blocks_overrun
from moepad.shared.plan import shard_in_layer as seat_of  # noqa: F401
from moepad.shared.plan import working_ranks as working_ranks
from moepad.shared.settings import Align as Align
from moepad.shared.settings import Widths as Widths

deal = columns_of


def aligned_width(logical: int, ranks: int, group: int, tile: int = TILE, seat: int = 0) -> int:
    return padded_width(columns_of(logical, ranks, seat, group), group, tile)


def marlin_tile(hidden: int) -> int:
    return TILE if hidden % HIDDEN_TILE == 0 else 2 * TILE


def pays_for_speed(shard: int, width: int) -> bool:
    return width <= shard * MOST_GROWTH
