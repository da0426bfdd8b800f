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
    """It stops even an engine that is not strict: a measured wrong result, or a failed build."""
