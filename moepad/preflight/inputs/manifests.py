"""The servers in what operators keep: Kubernetes, Compose, systemd units and shell scripts."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from moepad.preflight.inputs import compose, kubernetes, programs
from moepad.preflight.inputs.env_files import with_env_file
from moepad.preflight.inputs.files import LimitError, read_bytes, read_text, read_yaml
from moepad.preflight.inputs.launch import in_script, launches
from moepad.preflight.inputs.place import (
    ASSIGNMENT,
    Launch,
    Place,
    not_understood,
    split,
    unresolved,
)

MOST_SERVERS = 5000
_YAML = re.compile(r"""\A\s*\{|^["']?(apiVersion|kind|services)["']? *:""", re.MULTILINE)


def _line_of(setting: str, text: str) -> int:
    """The number of the only line that starts as the setting does, or else 0."""
    start = "".join(setting.split())
    lines = ("".join(line.removesuffix("\\").split()) for line in text.splitlines())
    found = [n for n, line in enumerate(lines, 1) if "=" in line[:-1] and start.startswith(line)]
    return found[0] if len(found) == 1 else 0


def _in_unit(text: str, place: Place) -> Iterator[Launch]:
    """configparser cannot read a unit, whose keys repeat."""
    lines = "\n".join(line for line in text.splitlines() if line.lstrip()[:1] not in ("#", ";"))
    settings: dict[str, list[str]] = {}
    for key, value in re.findall(r"^[ \t]*(\w+) *=(.*)", lines.replace("\\\n", " "), re.MULTILINE):
        value = re.sub(r"%([a-zA-Z])", lambda m: unresolved(m[0]), place.bounded(value.strip()))
        settings[key] = [*settings.get(key, ()), value] if value else []
    words = (word for value in settings.get("Environment", ()) for word in split(value))
    env = {match[1]: match[2] for match in map(ASSIGNMENT.fullmatch, words) if match}
    folder = place.folder.joinpath(*settings.get("WorkingDirectory", [])[-1:])
    place = replace(place, env=env, folder=folder)
    for file in settings.get("EnvironmentFile", ()):
        place = with_env_file(place, file.removeprefix("-"), place, "systemd")
    for key in ("ExecStartPre", "ExecStart", "ExecStartPost"):
        for line in settings.get(key, ()):
            command = []
            for word in split(line.lstrip("-@:+!")):
                if re.fullmatch(r"\$\w+", word) and word[1:] in place.env:
                    command += split(place.bounded(place.env[word[1:]]))
                else:
                    command.append(place.substitute(r"\$\{(\w+)\}", word))
            own = replace(place, line=_line_of(f"{key}={line}", text))
            yield from (each._replace(name="") for each in launches(command, own))


def _in_file(data: bytes, name: str, place: Place) -> Iterator[Launch]:
    text, path = read_text(data), place.folder / Path(name).name
    own_path = None if name == "-" else os.path.abspath(path)
    script = text.startswith("#!") or name.endswith((".sh", ".bash"))
    if not script and re.search(r"^\[Service\]", text, re.MULTILINE):
        drop_ins = sorted(Path(f"{path}.d").glob("*.conf"))
        parts = [data, *(read_bytes(each, may_be_empty=True) for each in drop_ins)]
        yield from _in_unit("\n".join(read_text(part, short=True) for part in parts), place)
    elif not script and (_YAML.search(text) or name.endswith((".yaml", ".yml", ".json"))):
        documents = read_yaml(text, "it")
        if project := list(filter(compose.is_compose, documents)):
            yield from compose.in_project(project, path, place)
        yield from kubernetes.in_documents(
            [d for d in documents if not compose.is_compose(d)], place
        )
    elif not script and re.search(r"^FROM ", text, re.MULTILINE):
        if "vllm" in text.lower() or programs.SIGNS.search(text):
            yield not_understood("the image", "a Dockerfile is not read", place)
    else:
        yield from in_script(read_text(data, short=True), place, path=own_path)


def read_manifest(data: bytes, name: str, place: Place) -> list[Launch]:
    """`place` has the file's folder, and the variables of whoever would run it."""
    try:
        found = list(_in_file(data, name, place))
    except RecursionError:
        raise LimitError("it calls itself, or is nested too deeply to follow") from None
    if len(found) > MOST_SERVERS:
        raise LimitError(f"it may start over {MOST_SERVERS:,} servers")
    return found
