"""The servers in a Compose project: its files merged as Compose merges them."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from moepad.preflight.inputs.env_files import interpolated, with_env_file
from moepad.preflight.inputs.files import (
    OVERRIDE,
    Json,
    read_bytes,
    read_yaml,
    scalar,
    table,
    tables,
)
from moepad.preflight.inputs.launch import in_container, mounted
from moepad.preflight.inputs.place import Launch, Place, attempt, split
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError

_DEFAULT_NAME = re.compile(r"(docker-)?compose\.ya?ml")


def is_compose(document: object) -> bool:
    keys = table(document)
    return "kind" not in keys and bool(table(keys.get("services")) or keys.get("include"))


def override_of(path: Path) -> Path | None:
    """The file that Compose merges into this one without being asked."""
    names = (f"{p}compose.override.{end}" for p in ("", "docker-") for end in ("yml", "yaml"))
    found = (path.parent / name for name in names if _DEFAULT_NAME.fullmatch(path.name))
    return next(filter(os.path.isfile, found), None)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _merged(base: Any, more: Any, key: str = "") -> Any:
    if OVERRIDE in table(more):
        base, more = None, more[OVERRIDE]
    if key == "environment" and isinstance(more, list):
        parts = (scalar(entry).partition("=") for entry in more)
        more = {name: value if equals else None for name, equals, value in parts}
    if isinstance(more, dict) and key != "env_file":
        own = {k: _merged(table(base).get(k), v, k) for k, v in more.items()}
        return {k: v for k, v in (table(base) | own).items() if more.get(k) != {OVERRIDE: None}}
    return _listed(base) + _listed(more) if key in ("env_file", "volumes") else more


def _load(paths: Sequence[Path], host: Place) -> list[Json]:
    files = [(read_bytes(path, may_be_empty=True), plain(path, 200)) for path in paths]
    host.spend(sum(len(data) + 2000 for data, _ in files))
    return [document for file in files for document in tables(read_yaml(*file))]


def _with_dotenv(host: Place, files: Sequence[str] = ()) -> Place:
    place = replace(host, env={})
    for file in files or ([".env"] if os.path.isfile(host.folder / ".env") else []):
        place = with_env_file(place, file, host)
    return place.with_env(host.env)


def _extended(service: Json, document: Json, host: Place) -> Json:
    if (base := service.get("extends")) is None:
        return service
    if file := table(base).get("file"):
        path = host.folder / interpolated(file, host)
        document, host = (_load([path], host) or [{}])[0], replace(host, folder=path.parent)
    name = scalar(table(base).get("service", base))
    if name not in table(document.get("services")):
        raise BadInputError(f"a service extends '{plain(name)}', which is not there")
    parent = _merged({}, _extended(table(document["services"][name]), document, host.deeper()))
    for at, each in enumerate(parent.get("env_file", [])):
        if isinstance(each, str):  # It is relative to the file that names it.
            parent["env_file"][at] = str(host.folder.absolute() / each)
    return table(_merged(parent, service))


def _services(documents: Sequence[Json], host: Place) -> dict[str, tuple[Json, Place]]:
    """Each with the folder and variables of the project that first names it."""
    found: dict[str, tuple[Json, Place]] = {}
    for document in documents:
        for entry in _listed(document.get("include")):
            spec = table(entry) or {"path": entry}
            paths, folders, files = (
                [host.folder.absolute() / interpolated(p, host) for p in _listed(spec.get(key))]
                for key in ("path", "project_directory", "env_file")
            )
            folder = next(iter([*folders, *(path.parent for path in paths)]), host.folder)
            inner = _with_dotenv(replace(host.deeper(), folder=folder), list(map(str, files)))
            found |= _services(_load(paths, host), inner)
        for name, service in table(document.get("services")).items():
            base, own = found.get(name, ({}, host))
            found[name] = _merged(base, _extended(table(service), document, host)), own
    return {name: each for name, each in found.items() if each[0]}


def _in_service(service: Json, host: Place) -> Iterator[Launch]:
    text = partial(interpolated, host=host)

    def words(value: object) -> list[str]:
        return list(map(text, value)) if isinstance(value, list) else split(text(value))

    place = replace(host, env={}, image=text(service.get("image")))
    for file in _listed(service.get("env_file")):
        spec = table(file) or {"path": file}
        path = str(host.folder.absolute() / os.path.expanduser(text(spec.get("path"))))
        if spec.get("required") is not False or os.path.isfile(path):
            place = with_env_file(place, path, host, "docker" if "format" in spec else "compose")
    given = {str(name): value for name, value in table(service.get("environment")).items()}
    place = place.with_env({k: host.env[k] for k in given.keys() & host.env.keys()})
    place = place.with_env({k: text(v) for k, v in given.items() if v is not None})
    volumes = [
        text(f"{each.get('source')}:{each.get('target')}" if isinstance(each, dict) else each)
        for each in _listed(service.get("volumes"))
    ]
    entrypoint = None if service.get("entrypoint") is None else words(service["entrypoint"])
    asks = str({k: v for k, v in service.items() if k in ("deploy", "gpus", "runtime", "devices")})
    place = replace(place, mounts=mounted(volumes))
    return in_container(entrypoint, words(service.get("command")), place, asks)


def in_project(documents: list[Json], path: Path, place: Place) -> Iterator[Launch]:
    host = _with_dotenv(place)
    if _DEFAULT_NAME.fullmatch(path.name) and (named := host.env.get("COMPOSE_FILE")):
        documents = _load([place.folder / each for each in named.split(":")], host)
    elif override := override_of(path):
        documents = documents + _load([override], host)
    for name, (service, own) in _services(documents, host).items():
        yield from attempt(partial(_in_service, service, own), own, str(name))
