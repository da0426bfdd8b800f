"""The tiles that a start-up tries. They are those that won somewhere in a sweep on Hopper."""

from moepad.load_fix.decode.launch import ProgramTile, Way

MOST_TOKENS = 64
_MOST_BY_PAIR = 4
_BY_PAIR = (
    (ProgramTile(4, 2048, 8), ProgramTile(8, 2048, 8)),
    (ProgramTile(8, 256, 4), ProgramTile(16, 128, 4)),
)
_BY_EXPERT = (
    (ProgramTile(32, 128, 4, 4), ProgramTile(32, 128, 4, 8)),
    (ProgramTile(128, 128, 4, 3), ProgramTile(64, 128, 2, 3, True)),
)
"""Each has those of `gate_up`, and then those of `down`."""


def tiles(by_expert: bool) -> tuple[tuple[ProgramTile, ...], tuple[ProgramTile, ...]]:
    return _BY_EXPERT if by_expert else _BY_PAIR


def first_ways(tokens: int) -> list[Way]:
    """One for each kind of kernel that may suit so many tokens, with its first tiles."""
    kinds = (False, True) if tokens <= _MOST_BY_PAIR else (True,)
    return [Way(tokens, by_expert, *(own[0] for own in tiles(by_expert))) for by_expert in kinds]
