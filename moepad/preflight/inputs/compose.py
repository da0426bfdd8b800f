"""The servers in a Compose file."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from moepad.preflight.inputs.launch import in_container, mounted
from moepad.preflight.inputs.place import Launch, Place, scalar, split, table, unresolved
from moepad.shared.errors import BadInputError

_REFERENCE = re.compile(r"\$\$|\$(\w+)|\$\{(\w+)(?:(:?)([-+?])((?:[^{}]|\{[^{}]*\})*))?\}")


def _interpolated(value: object, env: Mapping[str, str]) -> str:
    def expand(match: re.Match[str]) -> str:
        name, (colon, operator, other) = match[1] or match[2], match.groups()[2:]
        if name is None:
            return "$"
        unset = name not in env or bool(colon and not env[name])
        if operator in ("-", "+") and unset != (operator == "+"):
            return _interpolated(other, env)
        return "" if operator == "+" else env.get(name, unresolved(name))

    return _REFERENCE.sub(expand, scalar(value))


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _in_service(service: dict[str, Any], host: Place) -> Iterator[Launch]:
    def text(value: object) -> str:
        return _interpolated(value, host.env)

    def words(value: object) -> list[str]:
        return list(map(text, value)) if isinstance(value, list) else split(text(value))

    place = Place(folder=host.folder, image=text(service.get("image")))
    for file in _listed(service.get("env_file")):
        spec = table(file) or {"path": file}
        place = place.with_env_file(text(spec.get("path")), spec.get("required") is not False)
    given = service.get("environment")
    if not isinstance(given, dict):
        parts = (scalar(entry).partition("=") for entry in _listed(given))
        given = {name: value if equals else None for name, equals, value in parts}
    for name, value in given.items():
        if value is not None or name in host.env:
            place = place.with_env({str(name): host.env[name] if value is None else text(value)})
    volumes = [
        text(f"{each.get('source')}:{each.get('target')}" if isinstance(each, dict) else each)
        for each in _listed(service.get("volumes"))
    ]
    entrypoint = None if service.get("entrypoint") is None else words(service["entrypoint"])
    place = replace(place, mounts=mounted(volumes))
    return in_container(entrypoint, words(service.get("command")), place)


def _extended(service: dict[str, Any], services: dict[str, Any]) -> dict[str, Any]:
    for _ in services:
        base = service.get("extends")
        if base is None:
            return service
        if "file" in table(base):
            break
        parent = table(services.get(scalar(table(base).get("service", base))))
        envs = [each.get("environment") for each in (parent, service)]
        if all(envs) and type(envs[0]) is not type(envs[1]):
            break
        merged = envs[1] or envs[0]
        if all(envs):
            merged = (
                [*_listed(envs[0]), *_listed(envs[1])]
                if isinstance(envs[0], list)
                else table(envs[0]) | table(envs[1])
            )
        service = parent | service | {"environment": merged, "extends": parent.get("extends")}
    raise BadInputError("cannot follow its `extends`: pipe `docker compose config` in instead")


def in_file(document: dict[str, Any], place: Place) -> Iterator[Launch]:
    services = table(document.get("services"))
    dotenv = replace(place, env={}).with_env_file(str(place.folder / ".env"), required=False)
    host = dotenv.with_env(place.env)
    for name, service in services.items():
        try:
            found = list(_in_service(_extended(table(service), services), host))
        except BadInputError as error:
            found = [Launch((), place, problem=str(error))]
        yield from (launch._replace(name=str(name)) for launch in found)
