"""The lines of a log of any size that hold certain words, out of whatever collected them."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import BinaryIO, NamedTuple

from moepad.shared.text import printable

CHUNK = 2**20
LONGEST_LINE = 2**18
"""Of a longer one, only the end is sure to be read."""
_RECORD = re.compile(r'\{\s*"')
_POD_KEYS = {
    *("pod", "pod_name", "podname", "namespace", "namespace_name", "host", "hostname"),
    *("container", "container_name", "container_id", "_hostname", "_systemd_unit"),
}
_PROCESS_KEYS = {"process", "processname", "pid"}
_LEVEL_KEYS = {"level", "levelname"}
_POD = re.compile(
    r"\[pod/([^\]\s]+)\] "  # kubectl logs --prefix
    r"|([a-z][\w.-]*) +\| "  # docker compose logs
    r"| *(\d+): "  # srun --label
    r"|[A-Z][a-z]{2} +\d+ [\d:.]+ (\S+ [\w.@-]+)\[\d+\]: "  # journalctl
    r"|([a-z][\w.-]*(?: [a-z][\w.-]*){1,2}) (?=\(\w+ pid=|INFO |ERROR |WARNING )"  # stern
)
_PROCESS = re.compile(r"\(([^()]*pid=\d+[^()]*)\)|\[(rank\d+)\]")
_HARMLESS = re.compile(r"WARNING |\b(INFO|DEBUG) \d\d-\d\d ")


class Line(NamedTuple):
    text: str
    pod: str
    """Or container, or task. Empty where the log does not say."""
    process: tuple[str, ...]
    harmless: bool
    """vLLM also logs errors that it goes on from."""


def _with_newlines(text: str) -> str:
    """A progress bar ends its lines with a bare carriage return, and so do some collectors."""
    return text.replace("\r", "\n")


def _blocks(log: BinaryIO) -> Iterator[str]:
    """The log in blocks of whole lines."""
    first, rest = log.read(CHUNK), ""
    chunks = chain([first], iter(lambda: log.read(CHUNK), b""))
    # A log that was emptied under a running server starts with zeros.
    for text in codecs.iterdecode(chunks, json.detect_encoding(first.lstrip(b"\0")), "replace"):
        whole, _, rest = (rest[-LONGEST_LINE:] + _with_newlines(text)).rpartition("\n")
        yield whole
    yield rest


def _with_words(block: str, wanted: Sequence[str]) -> Iterator[str]:
    spans = set()
    for words in wanted:
        end = 0
        while (at := block.find(words, end)) >= 0:
            if (end := block.find("\n", at)) < 0:
                end = len(block)
            spans.add((block.rfind("\n", 0, at) + 1, end))
    return (block[max(start, end - LONGEST_LINE) : end] for start, end in sorted(spans))


def _fields(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _fields(each, name.lower().rpartition(".")[2])
    elif isinstance(value, list):
        for each in value:
            yield from _fields(each, key)
    else:
        yield key, str(value)


def _record(text: str) -> tuple[str, list[tuple[str, str]]]:
    """What stands before a JSON record, and its fields. Collectors differ in their names."""
    start = _RECORD.search(text, 0, 300)
    try:
        if start and "pid=" not in (before := text[: start.start()]):
            return before, list(_fields(json.loads(text[start.start() :])))
    except (ValueError, RecursionError):
        pass
    return text, []


def _unwrapped(block: str, wanted: Sequence[str], outer: Line) -> Iterator[Line]:
    for raw in _with_words(block, wanted):
        text, fields = _record(raw)
        text = printable(text)
        prefix = _POD.match(text[:300])
        pods: Iterable[str] = (outer.pod, *(prefix.groups() if prefix else ()))
        pods = chain(pods, (value[:200] for key, value in fields if key in _POD_KEYS))
        processes = chain(
            (name or rank for name, rank in _PROCESS.findall(text[:400])),
            (value[:200] for key, value in fields if key in _PROCESS_KEYS),
        )
        warns = any(key in _LEVEL_KEYS and value == "WARNING" for key, value in fields)
        line = Line(
            text,
            printable("/".join(filter(None, pods))),
            (*outer.process, *processes),
            outer.harmless or warns or bool(_HARMLESS.search(text)),
        )
        yield line
        if fields:
            inner = _with_newlines("\n".join(value for _, value in fields))
            yield from _unwrapped(inner, wanted, line)


def lines_with(log: BinaryIO, wanted: Sequence[str]) -> Iterator[Line]:
    """The lines that have any of these words, in order. The others are passed over at the speed of
    a search."""
    for block in _blocks(log):
        yield from _unwrapped(block, wanted, Line("", "", (), False))
