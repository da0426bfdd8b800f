"""How a fault shows in a log."""

from typing import NamedTuple


class Sign(NamedTuple):
    words: str
    """As they stand in the line. They are searched for as they are, which is quick."""
    line: str = ""
    """A pattern that the line must match too."""
    after: str = ""
    """A pattern that the same process's traceback must match, where other code has the same
    words."""


IN_MOE = r"fused_moe|_moe\b|_moe_|moe_wna16|routed_experts"
