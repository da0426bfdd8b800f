"""Reads a small file, with errors that name the file and the cause."""

import json
import os
import re
import sys
from collections.abc import Iterator
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from moepad.preflight.text import describe, kind_of, plain
from moepad.shared.errors import BadInputError

Json = dict[str, Any]

MAX_BYTES = 16 * 2**20
MOST_TEXT, MOST_LINES = 2**20, 20_000
DEEPEST, MOST_VALUES = 100, 500_000
OVERRIDE = "!override"


class LimitError(BadInputError):
    """The input is past one of the limits in docs/check.md."""


class Table(dict[str, Any]):
    """A YAML mapping, with the number of the line on which it starts."""

    line = 0


def read_bytes(path: Path, may_be_empty: bool = False) -> bytes:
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
    if not (may_be_empty or data.strip()):
        raise BadInputError(f"{name} is empty")
    if data.startswith(b"version https://git-lfs"):
        raise BadInputError(f"{name} is a Git LFS pointer: run `git lfs pull` for the real file")
    return data


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise BadInputError("`-` names the standard input, which is closed")
    return sys.stdin.buffer


def read_text(data: bytes, short: bool = False) -> str:
    """`short` is for what is followed line by line: a script, a unit or an environment file."""
    if short and (len(data) > MOST_TEXT or data.count(b"\n") > MOST_LINES):
        raise LimitError(f"a script, unit or env file is over 1 MiB or {MOST_LINES:,} lines")
    text = data.decode(json.detect_encoding(data), "replace")
    return re.sub(r"\r\n?", "\n", text)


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
        raise BadInputError(f"{name} must hold a JSON object, not {kind_of(value)}")
    return value


@cache
def _loader() -> Any:
    """Compose's `!override x` and `!reset` become `{OVERRIDE: x}` and `{OVERRIDE: None}`."""
    import yaml

    def tagged(loader: Any, tag: str, node: Any) -> object:
        if tag not in ("reset", "override"):
            return f"${{!{tag}}}"  # Another tool's, whose value is not known.
        bare = copy(node)
        bare.tag = loader.resolve(type(node), node.value, (True, False))
        return {OVERRIDE: None if tag == "reset" else loader.construct_object(bare, deep=True)}

    def with_line(loader: Any, node: Any) -> Iterator[Table]:
        mapping = Table()
        mapping.line = node.start_mark.line + 1
        yield mapping
        mapping.update(loader.construct_mapping(node))

    loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    loader.add_constructor("tag:yaml.org,2002:map", with_line)
    loader.add_multi_constructor("!", tagged)
    for word in ("value", "timestamp"):  # A bare `=` and a date are words to Kubernetes.
        loader.add_constructor(f"tag:yaml.org,2002:{word}", loader.construct_scalar)
    return loader


def read_yaml(data: bytes | str, name: str) -> list[Any]:
    """Every document. It is measured first, with its aliases written out."""
    import yaml

    opened: list[tuple[str | None, int]] = []
    total, sizes = 0, dict[str | None, int]()
    try:
        for event in yaml.parse(data, _loader()):
            if isinstance(event, yaml.AliasEvent):
                total += sizes.get(event.anchor, 1)
            elif isinstance(event, yaml.NodeEvent):
                opened.append((event.anchor, total))
                sizes[event.anchor] = MOST_VALUES  # An alias inside its own anchor has no end.
                total += 1 + len(getattr(event, "value", "")) // 64
            if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
                anchor, start = opened.pop()
                sizes[anchor] = total - start
            if len(opened) > DEEPEST:  # The C loader would overflow its stack.
                raise RecursionError(f"it is nested over {DEEPEST} deep")
            if total > MOST_VALUES:
                raise LimitError(f"{name} has over {MOST_VALUES:,} values, counting its aliases")
        return list(yaml.load_all(data, _loader()))
    except LimitError:
        raise
    except Exception as error:  # A tag's constructor raises what it likes: `!!bool maybe`.
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or "a value does not suit its tag"
        cause = plain(re.sub(r"'[^']{2,}'", "...", problem), 100)  # it quotes what it met
        where = f" at line {mark.line + 1}" if mark else ""
        raise BadInputError(f"{name} is not valid YAML: {cause}{where}") from None


def scalar(value: object) -> str:
    """A YAML value as the word that its container gets."""
    if isinstance(value, dict | list):
        raise BadInputError(f"expected a word, not {describe(value)}")
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)


def table(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def tables(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
