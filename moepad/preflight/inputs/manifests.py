"""The servers in what operators keep: Kubernetes, Compose, systemd units and shell scripts."""

import re
from collections.abc import Iterator
from dataclasses import replace

from moepad.preflight.inputs import compose, kubernetes
from moepad.preflight.inputs.files import read_yaml
from moepad.preflight.inputs.launch import in_script, launches
from moepad.preflight.inputs.place import ASSIGNMENT, Launch, Place, split, substitute, unresolved
from moepad.shared.errors import BadInputError

_YAML = re.compile(r"""\A\s*\{|^["']?(apiVersion|kind|services)["']?\s*:""", re.MULTILINE)


def _in_unit(text: str, place: Place) -> Iterator[Launch]:
    """configparser cannot read a unit, whose keys repeat."""
    lines = "\n".join(line for line in text.splitlines() if line.lstrip()[:1] not in ("#", ";"))
    settings = re.findall(r"^\s*(\w+)\s*=(.*)", re.sub(r"\\\n", " ", lines), re.MULTILINE)
    place, commands, files = replace(place, env={}), list[str](), []
    for key, value in settings:
        value = re.sub(r"%([a-zA-Z])", lambda m: unresolved(m[0]), value.strip())
        if key == "Environment":
            matches = filter(None, map(ASSIGNMENT.fullmatch, split(value)))
            place = (
                place.with_env({m[1]: m[2] for m in matches}) if value else replace(place, env={})
            )
        elif key == "EnvironmentFile":
            files.append(value)
        elif key == "WorkingDirectory":
            place = replace(place, folder=place.folder / value)
        elif key == "ExecStart":
            commands = [*commands, value.lstrip("-@:+!")] if value else []
    for file in files:  # They outrank `Environment=`, wherever they stand.
        place = place.with_env_file(file.removeprefix("-"))
    for command in commands:
        words = []
        for word in split(command):
            if re.fullmatch(r"\$\w+", word) and word[1:] in place.env:
                words += split(place.env[word[1:]])
            else:
                words.append(substitute(r"\$\{(\w+)\}", word, place.env))
        yield from (launch._replace(name="") for launch in launches(words, place))


def read_manifest(data: bytes, name: str, place: Place) -> list[Launch]:
    """`place` has the file's folder, and the variables of whoever would run it."""
    text = data.decode(
        "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace"
    )
    script = text.startswith("#!") or name.endswith((".sh", ".bash"))
    try:
        if not script and re.search(r"^\[Service\]", text, re.MULTILINE):
            return list(_in_unit(text, place))
        if script or not (_YAML.search(text) or name.endswith((".yaml", ".yml"))):
            return list(in_script(text.encode(), place))
    except BadInputError as error:
        raise BadInputError(f"{name}: {error}") from None
    documents = [each for each in read_yaml(text, name) if isinstance(each, dict)]
    services = (launch for each in documents for launch in compose.in_file(each, place))
    return [*services, *kubernetes.in_documents(documents, place)]
