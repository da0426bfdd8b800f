"""What the commands that run vLLM share: arguments and printing."""

import argparse
import json
import os
import signal
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

from moepad.shared.errors import BadInputError
from moepad.shared.text import printable


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not between 0 and a million seconds")
    return float(text)


def check_writable(path: Path) -> None:
    """Before the work, so that none of it is lost to a mistyped path."""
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


def versions_line(versions: dict[str, str | None]) -> str:
    return ", ".join(f"{name} {version or 'not installed'}" for name, version in versions.items())
