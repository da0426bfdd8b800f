"""The ways to launch the decode kernels. The tiles are those that won somewhere on Hopper."""

from enum import Enum
from typing import NamedTuple

MOST_TOKENS = 64
_MOST_STEPS, _MOST_WARPS = 24, 16


class Kernels(str, Enum):
    """Each is a module of this package."""

    BY_PAIR = "by pair"
    BY_EXPERT = "by expert"
    MARLIN = "marlin"


class ProgramTile(NamedTuple):
    """Of a matrix, what one program has at a time."""

    rows: int
    columns: int
    warps: int
    stages: int = 1

    def for_unrolling(self, length: int) -> "ProgramTile":
        """Widened, with its warps, until few of them cover a row. A loop of a hundred steps would
        take minutes to compile."""
        if length <= _MOST_STEPS * self.columns:
            return self
        wider = self._replace(columns=2 * self.columns, warps=min(2 * self.warps, _MOST_WARPS))
        return wider.for_unrolling(length)


class Way(NamedTuple):
    tokens: int
    """The most in a batch. Fewer take the same compiled kernels."""
    kernels: Kernels
    gate_up: ProgramTile
    down: ProgramTile


TILES: dict[Kernels, dict[str, tuple[ProgramTile, ...]]] = {
    Kernels.BY_PAIR: {
        "gate_up": (ProgramTile(4, 2048, 8), ProgramTile(4, 512, 2), ProgramTile(2, 256, 1)),
        "down": (ProgramTile(4, 1024, 4), ProgramTile(4, 256, 1), ProgramTile(8, 2048, 4)),
    },
    Kernels.BY_EXPERT: {
        "gate_up": tuple(ProgramTile(rows, 128, 4, n) for rows, n in ((32, 4), (32, 6), (64, 4))),
        "down": (ProgramTile(128, 128, 4, 3), ProgramTile(128, 128, 4, 2)),
    },
    Kernels.MARLIN: {
        "gate_up": (ProgramTile(8, 1024, 8), ProgramTile(8, 1024, 4), ProgramTile(8, 512, 4)),
        "down": (ProgramTile(8, 512, 4), ProgramTile(8, 512, 2), ProgramTile(8, 1024, 8)),
    },
}
_MOST_TOKENS = {Kernels.BY_PAIR: 8, Kernels.BY_EXPERT: MOST_TOKENS, Kernels.MARLIN: 8}


def first_ways(tokens: int, on_marlin: bool) -> list[Way]:
    """One for each of the kernels that may suit the batch, with its first tiles."""
    return [
        Way(tokens, kernels, tiles["gate_up"][0], tiles["down"][0])
        for kernels, tiles in TILES.items()
        if tokens <= _MOST_TOKENS[kernels] and (kernels is Kernels.MARLIN) == on_marlin
    ]
