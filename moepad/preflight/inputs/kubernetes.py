"""The servers in Kubernetes documents: in every pod, whichever kind of object holds it."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from moepad.preflight.inputs.files import Json, Table, scalar, table, tables
from moepad.preflight.inputs.launch import in_container
from moepad.preflight.inputs.place import Launch, Place, attempt, not_understood, unresolved
from moepad.preflight.inputs.programs import SERVING_KIND, SIGNS, is_vllm_image
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError

_REFERENCE = r"\$\((\w+)\)"
# What is read as a container, or only describes an object.
_LEAVES: tuple[str, ...] = (
    "containers",
    "initContainers",
    "mainContainer",
    "envs",
    "metadata",
    "status",
)
_LEAVES += ("selector", "nodeSelector", "affinity", "volumes")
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


def _within(value: object, leaves: Sequence[str] = _LEAVES) -> Iterator[Json]:
    """Every table."""
    if isinstance(value, dict):
        yield value
        value = [each for key, each in value.items() if key not in leaves]
    for each in value if isinstance(value, list) else ():
        yield from _within(each, leaves)


def _objects(value: object) -> Iterator[Json]:
    """Each document, or each item of a list of objects."""
    if isinstance(value, dict) and not (isinstance(value.get("items"), list) and "kind" in value):
        yield value
    else:
        for each in tables(value["items"] if isinstance(value, dict) else value):
            yield from _objects(each)


def _name(value: object) -> str:
    name = table(value).get("name")
    return name if isinstance(name, str) else ""


def _gpus(pod: Json) -> tuple[str, ...]:
    labels = [(key, [value]) for key, value in table(pod.get("nodeSelector")).items()]
    affinity = table(table(pod.get("affinity")).get("nodeAffinity"))
    for rule in _within(affinity.get("requiredDuringSchedulingIgnoredDuringExecution")):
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
        name = _name(source.get("configMapRef") or source.get("secretRef"))
        if "configMapRef" in source and name in maps:
            prefix = scalar(source.get("prefix"))
            place = place.with_env({f"{prefix}{k}": scalar(v) for k, v in maps[name].items()})
        else:
            place = place.lacking(f"envFrom '{plain(name)}'")
    for entry in tables(container.get("env")):
        value = place.substitute(_REFERENCE, scalar(entry.get("value")))
        if "valueFrom" in entry:
            key = table(table(entry["valueFrom"]).get("configMapKeyRef"))
            data = maps.get(_name(key), {})
            value = scalar(data.get(scalar(key.get("key")), unresolved(_name(entry))))
        place.spend(len(place.env))
        place = place.with_env({_name(entry): value})
    return place


def _with_volumes(container: Json, pod: Json, place: Place, maps: dict[str, Json]) -> Place:
    volumes = {_name(volume): volume for volume in tables(pod.get("volumes"))}
    files, mounts = {}, {}
    for mount in tables(container.get("volumeMounts")):
        volume, target = volumes.get(_name(mount), {}), scalar(mount.get("mountPath"))
        part = scalar(mount.get("subPath"))
        if host := scalar(table(volume.get("hostPath")).get("path")):
            mounts[target] = f"{host}/{part}"
        for source in (table(each.get("configMap")) for each in _within(volume)):
            data = maps.get(_name(source), {})
            for item in tables(source.get("items")) or [{"key": k, "path": k} for k in data]:
                key, path = scalar(item.get("key")), f"./{scalar(item.get('path'))}"
                inside = os.path.relpath(path, part or ".")
                if key in data and inside.split("/")[0] != "..":
                    files[os.path.normpath(f"{target}/{inside}")] = scalar(data[key])
    return replace(place, files=files, mounts=mounts)


def _in_container(container: Json, pod: Json, place: Place, maps: dict[str, Json]) -> list[Launch]:
    image = scalar(container.get("image"))
    place = replace(place, image=image, gpus=_gpus(pod), in_cluster=True)
    place = _with_volumes(container, pod, _with_variables(container, place, maps), maps)

    def words(key: str) -> list[str]:
        given = container.get(key) or []
        if not isinstance(given, list):
            raise BadInputError(f"its `{key}` must be a list")
        return [place.substitute(_REFERENCE, scalar(word)) for word in given]

    asks = str(container.get("resources"))
    return list(in_container(words("command") or None, words("args"), place, asks))


def _containers(holder: Json) -> Iterator[tuple[Json, Json]]:
    """Each that keeps running, with its pod."""
    for pod in _within(holder):
        first = tables(pod.get("initContainers"))
        sidecars = [each for each in first if each.get("restartPolicy") == "Always"]
        yield from ((each, pod) for each in (*tables(pod.get("containers")), *sidecars))
    spec = table(holder.get("spec"))  # Dynamo's: a graph of services, or one of them.
    for name, service in [("", spec), *table(spec.get("services")).items()]:
        pod = table(table(service).get("extraPodSpec"))
        main = table(pod.get("mainContainer"))
        if main and service.get("componentType") not in ("frontend", "planner"):
            env = [
                *tables(spec.get("envs")),
                *tables(service.get("envs")),
                *tables(main.get("env")),
            ]
            yield {"name": name, **main, "env": env}, pod


def _stray_setting(holder: Json) -> str | None:
    """The key that speaks of a server outside any container, which only a controller can read."""
    for key, value in (pair for each in _within(holder) for pair in each.items()):
        if SIGNS.search(str(key)) or (key == "parallelism" and isinstance(value, dict)):
            return str(key)
        values = value if isinstance(value, list) else [value]
        text = " ".join(each for each in values if isinstance(each, str))
        if key not in _LEAVES and SIGNS.search(text):
            return str(key)
        if key in ("engine", "runtime", "image", "repository") and is_vllm_image(text):
            return str(key)
    return None


def _at(mapping: Json, place: Place) -> Place:
    return replace(place, line=mapping.line if isinstance(mapping, Table) else 0)


def _with_group(holder: Json, pod: Json, place: Place) -> Place:
    """The variables that LeaderWorkerSet gives each pod, as far as the manifest tells them."""
    if holder.get("kind") != "LeaderWorkerSet":
        return place
    group = table(table(holder.get("spec")).get("leaderWorkerTemplate"))
    size = group.get("size", 1)
    known = {"LWS_GROUP_SIZE": str(size)} if isinstance(size, int | str) else {}
    if pod is table(group.get("leaderTemplate")).get("spec"):
        known["LWS_WORKER_INDEX"] = "0"
    return place.with_env(known)


def in_documents(documents: list[object], place: Place) -> Iterator[Launch]:
    objects = [each for document in documents for each in _objects(document)]
    every = [
        (_name(each.get("metadata")), table(each.get("data")))
        for each in _within(objects)
        if each.get("kind") == "ConfigMap"
    ]
    maps = dict(every)
    for name, data in every:
        if maps.get(name, data) != data:  # as in two namespaces: then neither is known to apply
            del maps[name]
    used = {
        _name(v) for each in _within(objects, ()) for k, v in each.items() if "configMap" in str(k)
    }
    for holder in objects:
        name, kind = _name(holder.get("metadata")), holder.get("kind")
        if kind == "CustomResourceDefinition" or (kind == "ConfigMap" and name in used):
            continue
        containers = list(_containers(holder))
        podless = not containers and SERVING_KIND.search(str(kind))
        if (key := _stray_setting(holder)) or podless:
            what = f"the key `{plain(key)}` in the object" if key else f"the {plain(kind)}"
            why = "only a container's command is read"
            yield not_understood(what, why, _at(holder, place))._replace(name=name)
            continue
        for container, pod in containers:
            label = "/".join(filter(None, (name, _name(container))))
            own = _with_group(holder, pod, _at(container, replace(place, env={})))
            yield from attempt(partial(_in_container, container, pod, own, maps), own, label)
