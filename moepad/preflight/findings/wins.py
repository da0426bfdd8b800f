"""The changes that the benchmark found to be faster. `make docs` writes them to wins.json."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).with_name("wins.json")


class Win(NamedTuple):
    format: str
    kernel: str
    """The one that runs the layer under TP."""
    state: str
    """`slow` on a fallback, `fast` where that setting has acted, and otherwise `plain`."""
    change: str
    """`ep`; or what `fast` changes: the `columns`, or only Triton's `tiles`."""
    new_kernel: str
    gain: str
    wins_at: str
    loses_at: str

    @property
    def words(self) -> str:
        slower = f", and slower at {self.loses_at}" if self.loses_at else ""
        return f"{self.gain} times as fast at {self.wins_at} tokens a step{slower}"


@cache
def measured() -> tuple[str, list[Win]]:
    """The card that was timed, and what won on it."""
    stored = json.loads(FILE.read_text())
    return stored["card"], [Win(**each) for each in stored["wins"]]
