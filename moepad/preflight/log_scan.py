"""Finds signs in a log of any size, a few megabytes at a time."""

import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from moepad.shared.signs import Sign
from moepad.shared.text import printable

CHUNK, CONTEXT = 2**22, 2**17
LONGEST_LINE = 2**15
_FEW, _MOST_TRIES = 2000, 200
# Nearly every sign stands on a line with one of these, and few other lines do.
_ANCHORS = (b"rror", b"assert ", b"Failure")
_PROCESS = re.compile(r"\(([^()]*pid=\d+[^()]*)\)|\[(rank\d+)\]")
_TRACEBACK = "Traceback (most recent call last)"


def windows(log: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Each with the offset at which its new lines start. What comes before is context."""
    kept, fresh = b"", 0
    while True:
        more = log.read(CHUNK)
        data = kept + more
        end = (
            max(data.rfind(b"\n", -LONGEST_LINE) + 1, len(data) - LONGEST_LINE)
            if more
            else len(data)
        )
        end = max(end, fresh)
        yield data[: end + (0 if data[end - 1 : end] == b"\n" else LONGEST_LINE)], fresh
        if not more:
            return
        start = max(end - CONTEXT, 0)
        kept, fresh = data[start:], end - start


def _bounds(data: bytes, at: int) -> tuple[int, int]:
    least = max(at - LONGEST_LINE, 0)
    end = data.find(b"\n", at, at + LONGEST_LINE)
    return max(data.rfind(b"\n", least, at) + 1, least), end if end >= 0 else at + LONGEST_LINE


def lines_with(
    data: bytes, start: int, words: bytes, most: int = _MOST_TRIES
) -> Iterator[tuple[int, int]]:
    for _ in range(most):
        if (at := data.find(words, start)) < 0:
            return
        first, start = _bounds(data, at)
        yield first, start


def text(data: bytes) -> str:
    return printable(data.decode(errors="replace"))


def _process(line: str) -> tuple[str, ...]:
    return tuple(a or b for a, b in _PROCESS.findall(line[:200]))


def _own_traceback(data: bytes, first: int, line: str) -> str:
    """What the same process logged since its traceback began, without the other ranks' lines."""
    process, own = _process(line), [line]
    for earlier in reversed(data[max(first - CONTEXT, 0) : first].splitlines()):
        each = text(earlier)
        if _process(each) == process:
            if _TRACEBACK in each or len(own) > 400:
                break
            own.append(each)
    return "\n".join(reversed(own))


def matches(data: bytes, fresh: int, signs: Sequence[Sign]) -> Iterator[tuple[Sign, str]]:
    """The first line for each sign that is there."""
    spans = [list(lines_with(data, fresh, anchor, _FEW)) for anchor in _ANCHORS]
    crowded = any(len(found) == _FEW for found in spans)
    suspects = (
        data[fresh:] if crowded else b"\n".join(data[a:b] for found in spans for a, b in found)
    )
    present = {words for words in {sign.words for sign in signs} if words.encode() in suspects}
    for sign in (sign for sign in signs if sign.words in present):
        for first, last in lines_with(data, fresh, sign.words.encode()):
            line = text(data[first:last])
            if "WARNING " in line or not re.search(sign.line, line):
                continue
            if not sign.after or re.search(sign.after, _own_traceback(data, first, line)):
                yield sign, line.strip()
                break
