"""The servers in Kubernetes documents: in every pod, whichever kind of object holds it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from moepad.preflight.inputs.launch import in_container
from moepad.preflight.inputs.place import (
    Launch,
    Place,
    scalar,
    substitute,
    table,
    tables,
    unresolved,
)
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError

Json = dict[str, Any]
_REFERENCE = r"\$\((\w+)\)"
_GPU_LABEL = re.compile(r".*(gpu\.product(-name)?|gpu[-./_](name|model|type|class)|accelerator)")
# The GPUs of AWS's instance families, whose nodes often have no other label.
_INSTANCES = {
    "p4d": "a100",
    "p4de": "a100",
    "p5": "h100",
    "p5e": "h200",
    "p5en": "h200",
    "p6-b200": "b200",
    "p6-b300": "b300",
    "g5": "a10",
    "g6": "l4",
    "g6e": "l40s",
}


def _objects(value: object, name: str, seen: set[int]) -> Iterator[tuple[Json, str]]:
    """Every table, once even if it has many aliases, with the name of the object that holds it."""
    if isinstance(value, dict | list) and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, dict):
            own = table(value.get("metadata")).get("name")
            name = own if "kind" in value and isinstance(own, str) else name
            yield value, name
        for each in value.values() if isinstance(value, dict) else value:
            yield from _objects(each, name, seen)


def _gpus(pod: Json) -> tuple[str, ...]:
    labels = [(key, [value]) for key, value in table(pod.get("nodeSelector")).items()]
    affinity = table(table(pod.get("affinity")).get("nodeAffinity"))
    for rule, _ in _objects(
        affinity.get("requiredDuringSchedulingIgnoredDuringExecution"), "", set()
    ):
        if rule.get("operator") == "In" and isinstance(rule.get("values"), list):
            labels.append((scalar(rule.get("key")), rule["values"]))
    for key, values in labels:
        if _GPU_LABEL.fullmatch(str(key)):
            return tuple(map(scalar, values))
    for key, values in labels:
        if str(key).endswith(("instance-type", "instance-family")):
            return tuple(_INSTANCES.get(scalar(v).partition(".")[0], scalar(v)) for v in values)
    return ()


def _with_variables(container: Json, place: Place, maps: dict[str, Json]) -> Place:
    for source in tables(container.get("envFrom")):
        name = scalar(table(source.get("configMapRef") or source.get("secretRef")).get("name"))
        if "configMapRef" in source and name in maps:
            prefix = scalar(source.get("prefix"))
            place = place.with_env({f"{prefix}{k}": scalar(v) for k, v in maps[name].items()})
        else:
            doubt = (
                f"envFrom '{plain(name)}' is not here: assumed that it sets no variable of vLLM's"
            )
            place = place.doubting(doubt)
    for entry in tables(container.get("env")):
        name, value = (
            scalar(entry.get("name")),
            substitute(_REFERENCE, scalar(entry.get("value")), place.env),
        )
        if "valueFrom" in entry:
            key = table(table(entry["valueFrom"]).get("configMapKeyRef"))
            data = maps.get(scalar(key.get("name")), {})
            value = scalar(data.get(scalar(key.get("key")), unresolved(name)))
        place = place.with_env({name: value})
    return place


def _with_volumes(container: Json, pod: Json, place: Place, maps: dict[str, Json]) -> Place:
    volumes = {scalar(volume.get("name")): volume for volume in tables(pod.get("volumes"))}
    files, mounts = {}, {}
    for mount in tables(container.get("volumeMounts")):
        volume, target = volumes.get(scalar(mount.get("name")), {}), scalar(mount.get("mountPath"))
        part = scalar(mount.get("subPath"))
        if host := scalar(table(volume.get("hostPath")).get("path")):
            mounts[target] = f"{host}/{part}"
        for key, text in maps.get(scalar(table(volume.get("configMap")).get("name")), {}).items():
            if part in ("", key):
                files[target if part else f"{target.rstrip('/')}/{key}"] = scalar(text)
    return replace(place, files=files, mounts=mounts)


def _in_container(container: Json, pod: Json, place: Place, maps: dict[str, Json]) -> list[Launch]:
    place = Place(
        folder=place.folder, image=scalar(container.get("image")), gpus=_gpus(pod), in_cluster=True
    )
    place = _with_volumes(container, pod, _with_variables(container, place, maps), maps)

    def words(key: str) -> list[str]:
        given = container.get(key) or []
        if not isinstance(given, list):
            raise BadInputError(f"its `{key}` must be a list")
        return [substitute(_REFERENCE, scalar(word), place.env) for word in given]

    return list(in_container(words("command") or None, words("args"), place))


def in_documents(documents: list[Json], place: Place) -> Iterator[Launch]:
    objects = list(_objects(documents, "", set()))
    every = [(name, table(o.get("data"))) for o, name in objects if o.get("kind") == "ConfigMap"]
    maps = dict(every)
    for name, data in every:
        if maps.get(name, data) != data:  # as in two namespaces: then neither is known to apply
            del maps[name]
    for pod, name in objects:
        for container in tables(pod.get("containers")):
            try:
                found = _in_container(container, pod, place, maps)
            except BadInputError as error:
                found = [Launch((), place, problem=str(error))]
            own = container.get("name")
            label = f"{name}/{own}" if isinstance(own, str) else name
            yield from (launch._replace(name=label) for launch in found)
