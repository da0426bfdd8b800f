"""Reads a small file, with errors that name the file and the cause."""

import json
import os
from pathlib import Path
from typing import Any

from moepad.preflight.text import describe, plain
from moepad.shared.errors import BadInputError

Json = dict[str, Any]

MAX_BYTES = 16 * 2**20
DEEPEST = 100


def read_bytes(path: Path) -> bytes:
    name = plain(path, 200)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        dangles = os.path.islink(path) and not os.path.exists(path)
        cause = "it is a link to a file that is not there" if dangles else error.strerror
        raise BadInputError(f"cannot read {name}: {cause}") from None
    except ValueError as error:
        raise BadInputError(f"cannot read {name}: {error}") from None
    if len(data) > MAX_BYTES:
        raise BadInputError(f"{name} is over 16 MiB, too large for a config file")
    if not data.strip():
        raise BadInputError(f"{name} is empty")
    if data.startswith(b"version https://git-lfs"):
        raise BadInputError(f"{name} is a Git LFS pointer: run `git lfs pull` for the real file")
    return data


def read_json(path: Path) -> Json:
    name = plain(path, 200)
    data = read_bytes(path)
    try:
        value = json.loads(data)  # From bytes, so that a BOM and UTF-16 are understood.
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise BadInputError(f"{name} is not valid JSON: {error.msg} at {where}") from None
    except UnicodeDecodeError:
        raise BadInputError(f"{name} is not JSON: it is neither UTF-8 nor UTF-16 text") from None
    except (RecursionError, ValueError):
        raise BadInputError(f"{name} has JSON nested too deeply or a number too long") from None
    if not isinstance(value, dict):
        raise BadInputError(f"{name} must hold a JSON object, not {describe(value)}")
    return value


def read_yaml(data: bytes | str, name: str) -> list[Any]:
    """Every document."""
    import yaml

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        depth = 0
        for event in yaml.parse(data, loader):  # The C loader would overflow its stack.
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > DEEPEST:
                raise RecursionError("it is nested too deeply")
        return list(yaml.load_all(data, loader))
    except Exception as error:  # A tag's constructor raises what it likes: `!!bool maybe`.
        mark = getattr(error, "problem_mark", None)
        cause = plain(getattr(error, "problem", None) or f"{type(error).__name__}: {error}", 100)
        where = f" at line {mark.line + 1}" if mark else ""
        raise BadInputError(f"{name} is not valid YAML: {cause}{where}") from None
