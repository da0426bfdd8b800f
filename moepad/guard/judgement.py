"""What the guard can conclude."""

from typing import NamedTuple

# The rules also give `check`'s verdicts "clean" and "mended", and the proof gives "right".
BROKEN, DENSE, OFF, UNKNOWN = "broken", "no-moe-layers", "off", "unknown"


class Judgement(NamedTuple):
    verdict: str
    words: str
    findings: tuple[str, ...] = ()
    """The ids of the errors that nothing mends."""
    fatal: bool = False
    """A wrong result was measured, so the engine is refused even outside strict mode."""
