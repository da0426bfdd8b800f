"""A `vllm serve` command line as one table of flags, its `--config` file included."""

import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from moepad.preflight.errors import UnresolvedError
from moepad.preflight.inputs.files import Json, read_bytes, read_yaml
from moepad.preflight.inputs.spelling import SWITCHES, VALUED, canonical, is_vllms, takes_no_value
from moepad.preflight.text import describe, flag_name, kind_of, plain
from moepad.shared.errors import BadInputError

VARIABLE = re.compile(r"[A-Z][A-Z0-9_]*=.*", re.DOTALL)
_UNRESOLVED = re.compile(r"\$(\((?P<program>[\w./-]+)|[{(!#]*(?P<name>%?\w+|[@*])|[{(])")
_LIKE_A_MODEL = re.compile(r"[./~].*|[\w.-]+/[\w.-]+|\w+://.*|.*\.json")
Reader = Callable[[str], bytes]


class CommandLine(NamedTuple):
    flags: Json
    """By long name, without the dashes. Only those that bear on padding."""
    variables: dict[str, str]
    """`NAME=value` words pasted ahead of the command."""
    ignored: tuple[str, ...]
    others: Json
    """The ignored flags, each with its first value or True."""
    unknown: tuple[str, ...] = ()
    """Those of the ignored flags that no known vLLM has."""


def require_resolved(value: object, where: str) -> None:
    """Names only the variable or the program, since a default or an argument may be secret."""
    if found := _UNRESOLVED.search(value if isinstance(value, str) else ""):
        name = f"$({found['program']})" if found["program"] else f"${{{found['name'] or '...'}}}"
        raise UnresolvedError(f"cannot resolve {plain(name)} in {where}")


def parse_command_line(
    words: Sequence[str],
    read: Reader = lambda path: read_bytes(Path(path)),
    exists: Callable[[str], bool] = os.path.exists,
) -> CommandLine:
    """No error quotes the value of a flag that is not read here, since that may be a secret."""
    pairs, loose = _split(words, exists)
    variables = dict(word.split("=", 1) for word in loose if VARIABLE.fullmatch(word))
    loose = [word for word in loose if not VARIABLE.fullmatch(word)]
    if loose[:2] == ["vllm", "serve"]:
        del loose[:2]
    for word in loose:
        require_resolved(word, "the command line")
    if len(loose) > 1:
        raise BadInputError(f"expected one model, but {len(loose)} words belong to no flag")
    if loose and re.search(r"\s--?[A-Za-z]", loose[0]) and not exists(loose[0]):
        raise BadInputError("the model and a flag are one word: take the quotes off")
    pairs += [("model", word) for word in loose]
    for name, value in pairs:
        if name.partition(".")[0] in (*VALUED, *SWITCHES):
            require_resolved(value, f"--{name}")
    files = [value for name, value in pairs if name == "config"]
    if files:
        pairs = _config_file(str(files[-1]), read) + pairs  # The command line wins.
    flags: Json = {}
    others: Json = {}
    ignored = []
    for spelling, value in pairs:
        name, *keys = spelling.split(".")
        if name.removeprefix("no-") in SWITCHES:
            flags[name.removeprefix("no-")] = _switch(name, value) != name.startswith("no-")
        elif name not in VALUED:
            ignored.append(plain(name if name.startswith("-") else "--" + name))
            if keys and isinstance(json_or_text(others.get(name, {})), dict):
                _set_nested(others, [name, *keys], json_or_text(value))
            else:
                others[name] = value
        elif keys:
            _set_nested(flags, [name, *keys], json_or_text(value))
        else:
            flags[name] = value
    unknown = tuple(plain(f"--{name}") for name in others if not is_vllms(name))
    return CommandLine(flags, variables, tuple(dict.fromkeys(ignored)), others, unknown)


def _split(
    words: Sequence[str], exists: Callable[[str], bool]
) -> tuple[list[tuple[str, Any]], list[str]]:
    """Each flag with its value, and the words that belong to none."""
    pairs: list[tuple[str, Any]] = []
    loose: list[str] = []
    spare: list[str] = []
    rest = [word for word in reversed(words) if word.strip() not in ("", "\\", "--")]
    while rest:
        word = rest.pop().strip()
        if word.startswith(("\N{EM DASH}", "\N{EN DASH}")):
            raise BadInputError(f"'{flag_name(word)}' starts with a typographic dash: type --")
        if not _is_flag(word):
            loose.append(word)
            continue
        spelling, equals, value = word.partition("=")
        if spelling in ("-e", "--env") and VARIABLE.fullmatch(value or "".join(rest[-1:])):
            loose.append(value or rest.pop())  # Docker's, pasted along.
            continue
        name = canonical(spelling)
        if re.search(r"\s--?[A-Za-z]", value) and name not in VALUED and value[:1] not in "{[":
            raise BadInputError(
                f"{flag_name(word)} and what follows are one word: take the quotes off"
            )
        if equals:
            pairs.append((name, value))
        elif name.partition(".")[0] in VALUED:
            if not rest or _is_flag(rest[-1]):
                raise BadInputError(f"{plain(spelling)} needs a value")
            pairs.append((name, rest.pop()))
        else:
            values = []
            while not takes_no_value(name) and rest and not _is_flag(rest[-1]):
                values.append(rest.pop())
            pairs.append((name, values[0] if values else True))
            spare += values[1:]
    for word in spare:
        if word.startswith("$"):
            require_resolved(word, "the command line")
    variables = [word for word in spare if word.startswith("VLLM_") and "=" in word]
    spare = [word for word in spare if word not in variables]
    # A flag that is not read here may take a list, of keys for one, or be followed by the model.
    last = [word for word in spare[-1:] if _LIKE_A_MODEL.fullmatch(word) or exists(word)]
    named = any(name in ("model", "config") for name, _ in pairs)
    named = named or not all(map(VARIABLE.fullmatch, loose))
    return pairs, [*loose, *variables, *([] if named else last)]


def _is_flag(word: str) -> bool:
    return re.match(r"-+[A-Za-z]", word) is not None


def _switch(name: str, value: object) -> bool:
    if isinstance(value, dict | list) or str(value).lower() not in ("true", "false"):
        raise BadInputError(f"--{name} is true or false, not {describe(value)}")
    return str(value).lower() == "true"


def json_or_text(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_object(name: str, value: object) -> Json:
    """The value of a flag that takes JSON."""
    table = {} if value is None else json_or_text(value)
    if not isinstance(table, dict):
        found = "text that is not one" if isinstance(table, str) else describe(table)
        raise BadInputError(f"--{plain(name)} must be a JSON object, not {found}")
    return table


def _set_nested(table: Json, keys: list[str], value: object) -> None:
    for key in keys[:-1]:
        table[key] = as_object(key, table.get(key))
        table = table[key]
    table[keys[-1]] = value


def _config_file(path: str, read: Reader) -> list[tuple[str, Any]]:
    name = plain(path, 200)
    documents = [each for each in read_yaml(read(path), name) if each is not None]
    table = documents[0] if documents else {}
    if not isinstance(table, dict):
        raise BadInputError(f"{name} must map flags to values, not hold {kind_of(table)}")
    if len(documents) > 1 or {"apiVersion", "kind", "services"} & table.keys():
        raise BadInputError(f"{name} is a manifest, not vLLM's --config file: pass it with --from")
    pairs = [(canonical(f"--{key}"), value) for key, value in table.items()]
    for key, value in pairs:
        if isinstance(value, dict | list) and not is_vllms(key.partition(".")[0]):
            raise BadInputError(f"{name} has a section '{plain(key)}', which is no flag of vLLM's")
    return pairs
