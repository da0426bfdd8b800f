"""A `vllm serve` command line as one table of flags, its `--config` file included."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from moepad.preflight.inputs.files import Json, read_bytes
from moepad.preflight.text import describe, plain
from moepad.shared.errors import BadInputError

SHORT = {
    "-tp": "tensor-parallel-size",
    "-dp": "data-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-pcp": "prefill-context-parallel-size",
    "-ep": "enable-expert-parallel",
    "-q": "quantization",
    "-n": "nnodes",
}
SWITCHES = ("enable-expert-parallel", "enable-eplb", "enable-lora")
VALUED = (
    *(name for name in SHORT.values() if name not in SWITCHES),
    *("model", "revision", "config", "hf-config-path", "hf-overrides", "dtype"),
    *("moe-backend", "kernel-config", "quantization-config", "all2all-backend", "eplb-config"),
    "expert-placement-strategy",
)
KNOWN = (*SWITCHES, *VALUED)
# Of vLLM's other flags, those that take no value, so that a model may follow them.
OTHER_SWITCH = re.compile(r"(no|enable|disable|skip|trust|enforce)-.*|async-scheduling|headless")
# vLLM's flags that are spelt much like ours.
LOOKALIKES = re.compile(r"data-parallel-size-local|decode-context.*|enable-ep-.*|.*-config")
SGLANG = re.compile(r"(tp|dp|pp|ep)(-size)?")
VARIABLE = re.compile(r"[A-Z][A-Z0-9_]*=.*", re.DOTALL)


class CommandLine(NamedTuple):
    flags: Json
    """By long name, without the dashes. Only those that bear on padding."""
    variables: dict[str, str]
    """`NAME=value` words pasted ahead of the command."""
    ignored: tuple[str, ...]
    others: Json
    """The ignored flags, each with its first value or True."""


def parse_command_line(words: Sequence[str]) -> CommandLine:
    pairs, loose = _split(words)
    variables = dict(word.split("=", 1) for word in loose if VARIABLE.fullmatch(word))
    loose = [word for word in loose if not VARIABLE.fullmatch(word)]
    if loose[:2] == ["vllm", "serve"]:
        del loose[:2]
    if len(loose) > 1:
        raise BadInputError(f"expected one model, but {describe(loose[1])} belongs to no flag")
    pairs += [("model", word) for word in loose]
    files = [value for name, value in pairs if name == "config"]
    if files:
        pairs = _config_file(Path(str(files[-1]))) + pairs  # The command line wins.
    flags: Json = {}
    others: Json = {}
    ignored = []
    for spelling, value in pairs:
        name, *keys = spelling.split(".")
        if name.removeprefix("no-") in SWITCHES:
            flags[name.removeprefix("no-")] = _switch(name, value) != name.startswith("no-")
        elif name not in VALUED:
            ignored.append(plain(name if name.startswith("-") else "--" + name))
            if keys and isinstance(_json_or_text(others.get(name, {})), dict):
                _set_nested(others, [name, *keys], _json_or_text(value))
            else:
                others[name] = value
        elif keys:
            _set_nested(flags, [name, *keys], _json_or_text(value))
        else:
            flags[name] = value
    return CommandLine(flags, variables, tuple(dict.fromkeys(ignored)), others)


def _split(words: Sequence[str]) -> tuple[list[tuple[str, Any]], list[str]]:
    """Each flag with its value, and the words that belong to none."""
    pairs: list[tuple[str, Any]] = []
    loose: list[str] = []
    spare: list[str] = []
    rest = [word for word in reversed(words) if word.strip() not in ("", "\\", "--")]
    while rest:
        word = rest.pop().strip()
        if word.startswith(("\N{EM DASH}", "\N{EN DASH}")):
            raise BadInputError(f"{describe(word)} starts with a typographic dash: type --")
        if not _is_flag(word):
            loose.append(word)
            continue
        spelling, equals, value = word.partition("=")
        name = _canonical(spelling)
        if equals:
            pairs.append((name, value))
        elif name.partition(".")[0] in VALUED:
            if not rest or _is_flag(rest[-1]):
                raise BadInputError(f"{plain(spelling)} needs a value")
            pairs.append((name, rest.pop()))
        else:
            values = []
            while not OTHER_SWITCH.fullmatch(name) and rest and not _is_flag(rest[-1]):
                values.append(rest.pop())
            pairs.append((name, values[0] if values else True))
            spare += values[1:]
    # A flag that we do not know may take a list, or be followed by the model.
    named = any(name in ("model", "config") for name, _ in pairs)
    return pairs, loose or ([] if named else spare[-1:])


def _is_flag(word: str) -> bool:
    return re.match(r"--?[A-Za-z]", word) is not None


def _canonical(spelling: str) -> str:
    """The long name of a flag. A misspelt one is an error: ignoring it would change the layout."""
    head, dot, keys = spelling.partition(".")
    if not head.startswith("--"):
        if re.fullmatch(r"-(tp|dp|pp|pcp)\d+", head):
            raise BadInputError(f"{plain(head)} needs a space or = before its number")
        return SHORT.get(head, head) + dot + keys
    name = head[2:].replace("_", "-")
    if SGLANG.fullmatch(name):
        raise BadInputError(f"vLLM has no --{name}: use -tp, -dp, -pp or --enable-expert-parallel")
    if name.removeprefix("no-") not in KNOWN:
        longer = [known for known in KNOWN if known.startswith(name)]
        if len(longer) == 1 and "-" in name:  # vLLM takes an abbreviation.
            name = longer[0]
        elif not LOOKALIKES.fullmatch(name):
            _refuse_near_miss(name)
    return name + dot + keys


def _refuse_near_miss(name: str) -> None:
    from difflib import get_close_matches

    for meant in get_close_matches(name.lower(), KNOWN, n=1, cutoff=0.9):
        raise BadInputError(f"vLLM has no --{plain(name)}: did you mean --{meant}?")


def _switch(name: str, value: object) -> bool:
    if isinstance(value, dict | list) or str(value).lower() not in ("true", "false"):
        raise BadInputError(f"--{name} is true or false, not {describe(value)}")
    return str(value).lower() == "true"


def _json_or_text(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_object(name: str, value: object) -> Json:
    """The value of a flag that takes JSON."""
    table = {} if value is None else _json_or_text(value)
    if not isinstance(table, dict):
        raise BadInputError(f"--{plain(name)} must be a JSON object, not {describe(value)}")
    return table


def _set_nested(table: Json, keys: list[str], value: object) -> None:
    for key in keys[:-1]:
        table[key] = as_object(key, table.get(key))
        table = table[key]
    table[keys[-1]] = value


def _config_file(path: Path) -> list[tuple[str, Any]]:
    import yaml

    name, data = plain(path, 200), read_bytes(path)
    try:
        table = yaml.safe_load(data)
    except Exception as error:  # a tag's constructor raises what it likes: `!!bool maybe`
        mark = getattr(error, "problem_mark", None)
        cause = plain(getattr(error, "problem", None) or type(error).__name__, 100)
        where = f" at line {mark.line + 1}" if mark else ""
        raise BadInputError(f"{name} is not valid YAML: {cause}{where}") from None
    if not isinstance(table, dict | None):
        raise BadInputError(f"{name} must map flags to values, not hold {describe(table)}")
    return [(_canonical(f"--{key}"), value) for key, value in (table or {}).items()]
