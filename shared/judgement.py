"""What the guard can conclude."""

from typing import NamedTuple

CLEAN, MENDED, BROKEN, UNKNOWN = "clean", "mended", "broken", "unknown"
DENSE, OFF, NOT_RUN = "no-moe-layers", "off", "not-run"
RIGHT = "right"
"""Only the proof gives this one."""


class Judgement(NamedTuple):
    verdict: str
    words: str
    findings: tuple[str, ...] = ()
    """The ids of the faults that nothing mends."""
    fatal: bool = False
    """It stops even an engine that is not strict."""
