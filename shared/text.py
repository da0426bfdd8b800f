"""Text from a log, a report or a server, made harmless to show."""

import re

_ESCAPES = re.compile(r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")


def printable(text: str) -> str:
    """Without escape codes, and whatever else a terminal obeys or XML forbids. Lines are kept."""
    text = _ESCAPES.sub("", text)
    if text.isprintable():
        return text
    return "".join(char for char in text if char.isprintable() or char in "\n\t")


def one_line(text: object) -> str:
    return " ".join(printable(str(text)).split())
