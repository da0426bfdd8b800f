"""Environment files, and Compose's `${NAME:-default}`."""

import io
import os
import re
from pathlib import Path
from typing import Literal

from moepad.preflight.inputs.files import read_bytes, read_text, scalar
from moepad.preflight.inputs.place import Place, unresolved
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError

_REFERENCE = r"\$(\w+)|\$\{(\w+)(?:(:?)([-+?])((?:[^{}$]|\$(?!\{)|\$?\{[^{}]*\})*))?\}"
Dialect = Literal["compose", "docker", "systemd"]


def interpolated(value: object, host: Place) -> str:
    def expand(match: re.Match[str]) -> str:
        name, (colon, operator, other) = match[1] or match[2], match.groups()[2:]
        unset = name not in host.env or bool(colon and not host.env[name])
        if operator in ("-", "+") and unset != (operator == "+"):
            return interpolated(other, host)
        return "" if operator == "+" else host.env.get(name, unresolved(name))

    return host.substitute(_REFERENCE, scalar(value), expand)


def with_env_file(place: Place, given: str, host: Place, reader: Dialect = "compose") -> Place:
    """Docker takes each value as it stands, systemd unquotes it, and Compose also interpolates."""
    from dotenv.parser import parse_stream

    name, path = plain(given, 200), host.path(given)
    if not os.path.isfile(path) or os.path.basename(path) in host.written:
        return place.lacking(name)
    text, found = read_text(read_bytes(Path(path), may_be_empty=True), short=True), dict(place.env)
    if reader == "docker":
        for key, equals, value in re.findall(r"^[ \t]*(\w+)(=?)(.*)", text, re.MULTILINE):
            found |= {key: value if equals else host.env[key]} if equals or key in host.env else {}
        return place.with_env(found)
    # python-dotenv lacks Compose's `NAME: value` and systemd's `; comment`.
    text = re.sub(r"^(\w+:)|^;", lambda m: m[1][:-1] + "=" if m[1] else "#", text, flags=re.M)
    for key, value, (line, number), error in parse_stream(io.StringIO(text)):
        host.spend(len(found) + len(line))
        if error:
            number += line.removesuffix(line.lstrip()).count("\n")
            raise BadInputError(f"line {number} of {name} is not NAME=value")
        if value and reader == "compose" and not line.partition("=")[2].lstrip().startswith("'"):
            value = interpolated(value, host.with_env({**found, **host.env}))
        if key and (value is not None or key in host.env):
            found[key] = host.env[key] if value is None else value
    return place.with_env(found)
