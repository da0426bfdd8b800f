"""Where a command runs: its variables, the files that it can see, and its image."""

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from moepad.preflight.inputs.files import read_bytes
from moepad.preflight.text import describe, plain
from moepad.shared.errors import BadInputError

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


def unresolved(name: str) -> str:
    """What stands for a value that is not known. It is an error only where it matters."""
    return f"${{{name}}}"


def substitute(reference: str, text: str, env: Mapping[str, str]) -> str:
    """As systemd and Kubernetes do it: `$$` is a dollar, and an unknown name stays as it is."""
    return re.sub(rf"\$\$|{reference}", lambda m: env.get(m[1], m[0]) if m[1] else "$", text)


def scalar(value: object) -> str:
    """A YAML value as the word that its container gets."""
    if isinstance(value, dict | list):
        raise BadInputError(f"expected a word, not {describe(value)}")
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)


def table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def tables(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def split(text: str, comments: bool = False) -> list[str]:
    try:
        return shlex.split(text, comments)
    except ValueError as error:
        raise BadInputError(f"cannot split '{plain(text)}': {error}") from None


@dataclass(frozen=True)
class Place:
    env: Mapping[str, str] = field(default_factory=dict)
    folder: Path = Path()
    """Where relative paths are looked for, after the current folder."""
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

    def with_env(self, more: Mapping[str, str]) -> "Place":
        return replace(self, env={**self.env, **more})

    def doubting(self, doubt: str) -> "Place":
        return replace(self, doubts=(*self.doubts, doubt))

    def path(self, given: str) -> str:
        """Where the file is on this machine, or else `given`, which may be a Hub id."""
        inside = [m for m in self.mounts if given == m or given.startswith(m.rstrip("/") + "/")]
        mount = max(inside, key=len, default=None)
        outside = self.mounts[mount] + "/" + given[len(mount) :] if mount else given
        outside = os.path.normpath(os.path.expanduser(outside))
        if not mount and os.path.exists(outside):
            return given
        found = (each for each in (str(self.folder / outside), outside) if os.path.exists(each))
        return next(found, given) if given.strip() else given

    def read(self, given: str) -> bytes:
        return (
            self.files[given].encode()
            if given in self.files
            else read_bytes(Path(self.path(given)))
        )

    def with_env_file(self, given: str, required: bool = True) -> "Place":
        """`NAME=value` lines, as Docker, Compose and systemd all read them."""
        if not os.path.isfile(self.path(given)):
            doubt = f"{plain(given, 200)} is not here: assumed that it sets no variable of vLLM's"
            return self.doubting(doubt) if required else self
        found = {}
        size = os.path.getsize(self.path(given))
        for line in self.read(given).decode(errors="replace").splitlines() if size > 1 else ():
            if match := ASSIGNMENT.fullmatch(line.strip().removeprefix("export ")):
                found[match[1]] = match[2]
                with suppress(ValueError):
                    found[match[1]] = " ".join(shlex.split(match[2], comments=True))
        return self.with_env(found)


class Launch(NamedTuple):
    """One `vllm serve`, as found in a file or on a pasted line."""

    words: tuple[str, ...]
    """What follows `serve`."""
    place: Place
    name: str = ""
    problem: str = ""
    """Why its command could not be read."""
