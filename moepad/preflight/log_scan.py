"""Follows each pod of a log through its starts, and finds the signs in its latest."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from moepad.preflight.inputs import server_log
from moepad.preflight.inputs.log_lines import Line, lines_with
from moepad.shared.errors import BadInputError
from moepad.shared.signs import REFUSAL, ModelPart, Sign, first_shown

MOST_PODS = 1000
_MOST_PROCESSES, _MOST_FRAMES = 256, 200
_TRACEBACK = "Traceback (most recent"
_IN_A_TRACEBACK = ("File ", "    ")
_ANCHORS = ("rror", "assert ", "Failure", "divisible ")
"""Every sign stands on a line with one of these, and few other lines do."""
Signs = Sequence[tuple[str, Sign]]
"""Each with the id of its finding."""


class Seen(NamedTuple):
    line: str
    layer: ModelPart | None
    """None where the finding itself says which."""


@dataclass
class Pod:
    start: server_log.Start = field(default_factory=server_log.Start)
    seen: dict[str, Seen] = field(default_factory=dict)
    earlier: dict[str, None] = field(default_factory=dict)
    """The findings of the starts before the latest."""


class _Scan:
    def __init__(self, signs: Signs) -> None:
        self.pods: dict[str, Pod] = {}
        self._signs = signs
        self._frames: dict[tuple[str, ...], deque[str]] = {}

    def _pod(self, name: str) -> Pod:
        if name not in self.pods:
            if len(self.pods) == MOST_PODS:
                raise BadInputError(f"the log has over {MOST_PODS} pods: pass one server's")
            self.pods[name] = Pod()
        return self.pods[name]

    def _read_error(self, line: Line) -> None:
        process = (line.pod, *line.process)
        frames = self._frames.pop(process, None)
        if frames is None or _TRACEBACK in line.text:
            frames = deque(maxlen=_MOST_FRAMES)
        self._frames[process] = frames
        if len(self._frames) > _MOST_PROCESSES:
            del self._frames[next(iter(self._frames))]  # the one that has been silent for longest
        if any(words in line.text for words in _IN_A_TRACEBACK):
            frames.append(line.text[-400:])
        anchored = any(words in line.text for words in _ANCHORS)
        if found := anchored and first_shown(line.text, frames, self._signs):
            name, sign, near = found
            seen = Seen(near.strip(), sign.layer)
            known = self._pod(line.pod).seen
            if name not in known or REFUSAL in seen.line:  # which follows vLLM's own error
                known[name] = seen

    def read(self, line: Line) -> None:
        if any(mark in line.text for mark in server_log.MARKS):
            pod = self._pod(line.pod)
            if server_log.begins_a_start(line.text):
                pod.earlier |= dict.fromkeys(pod.seen)
                pod.start, pod.seen = pod.start.again(), {}
                self._frames = {k: v for k, v in self._frames.items() if k[0] != line.pod}
                pod.start.read(line.text)
                return
            pod.start.read(line.text)
        if not line.harmless:
            self._read_error(line)


def scan(log: BinaryIO, signs: Signs) -> dict[str, Pod]:
    """The pods that have a start or a sign, by name."""
    found = _Scan(signs)
    for line in lines_with(log, (_TRACEBACK, *_IN_A_TRACEBACK, *_ANCHORS, *server_log.MARKS)):
        found.read(line)
    return {name: pod for name, pod in found.pods.items() if pod.start.begun or pod.seen}
