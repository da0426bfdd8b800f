"""The tiles that a start-up tries. They are those that won somewhere in a sweep on Hopper."""

from moepad.load_fix.decode.launch import ProgramTile, Way

MOST_TOKENS = 64
_MOST_BY_PAIR, _FEWEST_BY_EXPERT = 16, 2
_BY_PAIR = (
    (ProgramTile(2, 2048, 4), ProgramTile(1, 1024, 2)),
    (ProgramTile(8, 256, 4), ProgramTile(4, 128, 2)),
)
_BY_EXPERT = (
    (ProgramTile(32, 128, 4, 4), ProgramTile(16, 128, 2, 4)),
    (ProgramTile(64, 128, 2, 3), ProgramTile(128, 64, 4, 3)),
)
"""Each has those of `gate_up`, and then those of `down`."""


def tiles(by_expert: bool) -> tuple[tuple[ProgramTile, ...], tuple[ProgramTile, ...]]:
    return _BY_EXPERT if by_expert else _BY_PAIR


def first_ways(tokens: int) -> list[Way]:
    """One for each kind of kernel that may suit so many tokens, with its first tiles."""
    suits = {False: tokens <= _MOST_BY_PAIR, True: tokens >= _FEWEST_BY_EXPERT}
    return [
        Way(tokens, by_expert, *(own[0] for own in tiles(by_expert)))
        for by_expert in suits
        if suits[by_expert]
    ]
