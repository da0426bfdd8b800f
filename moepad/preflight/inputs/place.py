"""Where a command runs: its variables, the files that it can see, and its image."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from moepad.preflight.inputs.files import LimitError, read_bytes, read_text
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError, CommandError, UndeterminedError

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
MOST_STEPS, LONGEST, MOST_NESTED = 100_000, 2**17, 16
DRY_RUN = "To check it, run the real launcher with VLLM_MOEPAD_DRY_RUN=1"


def unresolved(name: str) -> str:
    """What stands for a value that is not known. It is an error only where it matters."""
    return f"${{{name}}}"


def split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BadInputError(f"cannot split a command into words: {error}") from None


@dataclass(frozen=True)
class Place:
    env: Mapping[str, str] = field(default_factory=dict)
    folder: Path = Path()
    """Where relative paths are looked for, before the current folder."""
    mounts: Mapping[str, str] = field(default_factory=dict)
    """From a path in the container to one here."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Those that a manifest holds itself, by their path in the container."""
    image: str | None = None
    gpus: tuple[str, ...] = ()
    in_cluster: bool = False
    """Then this machine's GPU says nothing of its own."""
    doubts: tuple[str, ...] = ()
    """What could not be read, and may hold settings."""
    written: set[str] = field(default_factory=set)
    """The names of the files that a command may change. Shared, as `steps` is."""
    line: int = 0
    """Of a manifest or a unit, where the command stands. 0 if that is not known."""
    depth: int = 0
    steps: list[int] = field(default_factory=lambda: [0], compare=False)
    """One count for every place that a file leads to."""

    def with_env(self, more: Mapping[str, str]) -> "Place":
        return replace(self, env={**self.env, **more})

    def lacking(self, source: str) -> "Place":
        doubt = f"{source} is not here, and may set variables of vLLM's"
        return replace(self, doubts=(*self.doubts, doubt))

    def deeper(self) -> "Place":
        if self.depth >= MOST_NESTED:
            raise LimitError(f"it calls or includes itself, or nests over {MOST_NESTED} deep")
        return replace(self, depth=self.depth + 1)

    def spend(self, size: int) -> None:
        self.steps[0] += 1 + size // 200
        if self.steps[0] > MOST_STEPS:
            raise LimitError(f"it takes over {MOST_STEPS:,} steps to follow")

    def bounded(self, text: str) -> str:
        self.spend(len(text))
        if len(text) > LONGEST:
            raise LimitError(f"a variable or command grows past {LONGEST // 1024} KiB")
        return text

    def substitute(
        self, reference: str, text: str, value: Callable[[re.Match[str]], str] | None = None
    ) -> str:
        """`$$` is a dollar. Without `value`, a name that is not known stays as it is."""

        def one(match: re.Match[str]) -> str:
            if match[0] == "$$":
                return "$"
            return self.bounded(value(match) if value else self.env.get(match[1], match[0]))

        return self.bounded(re.sub(rf"\$\$|{reference}", one, text))

    def _mount(self, given: str) -> str | None:
        inside = (m for m in self.mounts if given == m or given.startswith(m.rstrip("/") + "/"))
        return max(inside, key=len, default=None)

    def path(self, given: str) -> str:
        """Where the file is on this machine, or else `given`, which may be a Hub id."""
        mount = self._mount(given)
        outside = self.mounts[mount] + "/" + given[len(mount) :] if mount else given
        outside = os.path.normpath(os.path.expanduser(outside))
        found = [each for each in (str(self.folder / outside), outside) if os.path.exists(each)]
        return found[0] if found and given.strip() and (mount or found[0] != outside) else given

    def exists(self, given: str) -> bool:
        return os.path.exists(self.path(given))

    def read(self, given: str) -> bytes:
        if os.path.basename(given) in self.written:
            raise UndeterminedError(f"the script itself writes {plain(given, 200)}. {DRY_RUN}")
        if (inside := os.path.normpath(given)) in self.files:
            return self.files[inside].encode(errors="replace")
        return read_bytes(Path(self.path(given)))

    def script(self, given: str) -> str | None:
        """None if it is not here, is a binary, or is not yet what will be run."""
        here = (self.image is None or self._mount(given)) and os.path.isfile(self.path(given))
        try:
            held = os.path.normpath(given) in self.files
            data = self.read(given) if here or held else b"\0"
        except CommandError:
            return None
        self.spend(len(data))
        return None if b"\0" in data else read_text(data, short=True) + "\n"


class Launch(NamedTuple):
    """One `vllm serve`, as found in a file or on a pasted line."""

    words: tuple[str, ...]
    """What follows `serve`."""
    place: Place
    name: str = ""
    problem: CommandError | None = None
    """Why there is no command to judge."""
    signs: bool = False
    """Whether the words of a command that was not understood speak of a server."""


def program_of(words: Sequence[str]) -> str:
    """How a message names a command. Its arguments may be secrets, and so may a word by itself."""
    name, *rest = re.split(r"[\s=]", " ".join(words[:2]).strip())
    return f"`{plain(name)}`" if rest or re.match(r"[./~$]|.*\.(sh|py)$", name) else "a command"


def not_understood(what: str, why: str, place: Place) -> Launch:
    """`what` names a program, a key or a file, and never quotes a value."""
    where = f" on line {place.line}" if place.line else ""
    said = f"{what}{where} may start a server, and was not understood ({why}). {DRY_RUN}"
    return Launch((), place, problem=UndeterminedError(said))


def attempt(read: Callable[[], Iterable[Launch]], place: Place, name: str) -> list[Launch]:
    """One server's bad input costs no other's verdict. A limit ends the whole file."""
    try:
        found = list(read())
    except LimitError:
        raise
    except CommandError as error:
        found = [Launch((), place, problem=error)]
    return [launch._replace(name=name) for launch in found]
