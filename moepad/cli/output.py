"""What the commands share in their printing."""

import json
import os
import signal
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

from moepad.shared.errors import BadInputError, Exit
from moepad.shared.text import printable

_COLOURS = {Exit.FINE: "32", Exit.PROBLEM: "31", Exit.BAD_INPUT: "31", Exit.UNDETERMINED: "33"}


def check_writable(path: Path) -> None:
    """Call this before the work, so that none of it is lost to a mistyped path."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BadInputError(f"cannot write {path}: it is a folder, or in no writable one")


def clean_up_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def progress(message: str) -> None:
    with suppress(OSError):  # a full log must not cost the result
        print(printable(message), file=sys.stderr, flush=True)


def print_json(data: dict[str, Any]) -> None:
    print(json.dumps(data, indent=2))


def wrapped(text: str, first: str = "", indent: int = 4) -> str:
    return textwrap.fill(
        printable(text), 100, initial_indent=first, subsequent_indent=" " * indent,
        break_on_hyphens=False, break_long_words=False,
    )  # fmt: skip


def coloured(text: str, meaning: Exit) -> str:
    """Green, red or yellow, on a terminal. See https://no-color.org."""
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return f"\x1b[1;{_COLOURS[meaning]}m{text}\x1b[0m"


def answer(text: str, meaning: Exit, lead: str = "Result: ") -> str:
    """What a command's output starts with."""
    return coloured(wrapped(text, lead, len(lead)), meaning)


def case_progress(done: int, total: int, case_id: str) -> None:
    progress(f"[{done}/{total}] {case_id}" if done else f"Loading vLLM for {total} cases...")


def versions_line(versions: dict[str, str | None]) -> str:
    return ", ".join(f"{name} {version or 'not installed'}" for name, version in versions.items())
