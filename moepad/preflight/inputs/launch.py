"""Finds the `vllm serve` in a command. Whatever else may start a server is reported as such."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from moepad.preflight.inputs import programs as known
from moepad.preflight.inputs.env_files import with_env_file
from moepad.preflight.inputs.flags import require_resolved
from moepad.preflight.inputs.place import (
    ASSIGNMENT,
    Launch,
    Place,
    attempt,
    not_understood,
    program_of,
)
from moepad.preflight.inputs.shell import Script
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError

_FOLLOWED = (known.SERVER, known.DOCKER_RUN, known.WRAPPER, known.SHELL)
_VALUED, _NO_VALUE = re.compile(r"-(?!E|-no-)-?\w[\w-]*"), re.compile(r"^-|^\w+=(?!=)|\.sh$")


def _spelt(words: Sequence[str]) -> str:
    """The command as the tables of programs spell it."""
    line = (
        " ".join([re.sub(r"^(/usr(/local)?)?/s?bin/", "", words[0]), *words[1:]]) if words else ""
    )
    line = re.sub(r"^\S*/(?=(vllm|python[\d.]*|ray|pip3?|hf|uv|conda|tini) )", "", line)
    return re.sub(r"^(python[\d.]*|\$\S*PY\S*) ", "python ", line)


def _is_known(words: Sequence[str]) -> bool:
    return any(table.match(_spelt(words[:4])) for table in (*_FOLLOWED, known.INERT))


def docker_options(words: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """The options of `docker run` with their values, and the words from the image on."""
    options, rest = [], list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        name, equals, value = word.partition("=")
        if not word.startswith("--") and len(name) > 2 and word[1] in "evpwum":
            name, value = word[:2], word[2:]
        elif not equals and not known.DOCKER_SWITCH.fullmatch(word):
            value = rest.pop(0) if rest and not re.match(r"-+[A-Za-z]", rest[0]) else ""
        options.append((name, value))
    return options, rest


def mounted(volumes: Sequence[str]) -> dict[str, str]:
    """Maps each target to its source, from volumes in the form `source:target[:mode]`."""
    parts = (volume.split(":") for volume in volumes)
    return {each[1]: each[0] for each in parts if len(each) > 1}


def _docker_run(words: Sequence[str], host: Place) -> Iterator[Launch]:
    options, rest = docker_options(words)
    if not rest:
        raise BadInputError("`docker run` names no image")
    if rest[0].startswith("$") and rest[1:2] and known.is_vllm_image(rest[1]):
        require_resolved(rest[0], "the options of `docker run`")
    place, entrypoint, volumes = replace(host, env={}, files={}, image=rest[0]), None, []
    for name, value in sorted(options, key=lambda option: option[0] != "--env-file"):
        variable, equals, text = value.partition("=")
        if name in ("-e", "--env") and (equals or variable in host.env):
            place = place.with_env({variable: text if equals else host.env[variable]})
        elif name in ("-e", "--env") and "$" in variable:
            place = place.lacking(plain(variable))
        elif name == "--env-file":
            place = with_env_file(place, value, host, "docker")
        elif name == "--entrypoint":
            entrypoint = [value] if value else []
        elif name in ("-v", "--volume"):
            volumes.append(value)
        elif name == "--mount":
            spec = dict(part.partition("=")[::2] for part in value.split(","))
            target = spec.get("target") or spec.get("dst") or spec.get("destination")
            volumes.append(f"{spec.get('source') or spec.get('src')}:{target}")
    place = replace(place, mounts=mounted(volumes))
    return in_container(entrypoint, rest[1:], place, str(options))


def in_container(
    entrypoint: Sequence[str] | None, args: Sequence[str], place: Place, asks: str
) -> Iterator[Launch]:
    """`entrypoint` is None for the image's own. `asks` is its request for devices, as text."""
    words, image = [*(entrypoint or ()), *args], place.image or ""
    ours = known.is_vllm_image(image)
    if entrypoint is None and ours and words and not _is_known(words):
        found = [Launch(tuple(words[words[0] == "serve" :]), place)]  # It is `vllm serve`.
    elif not words or (entrypoint is None and not _is_known(words)):
        found = [not_understood("the image's own command", "it is not known", place)]
    else:
        found = attempt(partial(launches, words, place), place, "")
    command = " ".join([image, *words])
    text = " ".join([command, *place.env, *place.env.values(), *place.files.values()])
    signs = known.SIGNS.search(text) or known.DEVICE.search(asks) or "$" in image
    another = known.OTHER_ENGINE.search(command) and "vllm" not in command
    sure = any(launch.signs or not launch.problem for launch in found)
    likely = ours or sure or (signs and not another)
    return iter(found if likely else ())


def in_script(
    source: str, place: Place, arguments: Sequence[str] | None = None, path: str | None = None
) -> Iterator[Launch]:
    """`arguments` start with $0. `path` is $0 for a script whose other arguments are not known."""
    script = Script(place, arguments, path)
    script.follow(source)
    for words, own, line in script.commands:
        yield from attempt(partial(launches, words, own), own, f"line {line}")


def _unwrapped(words: list[str], place: Place) -> tuple[list[str], Place]:
    """What a wrapper runs, from the words after its name."""
    while words and re.match(r"-|\d", words[0]):
        option, words = words[0], words[1:]
        value = "".join(words[:1])
        if option in ("-i", "--ignore-environment"):
            place = replace(place, env={})
        elif _VALUED.fullmatch(option) and not _NO_VALUE.search(value) and not _is_known(words):
            words = words[1:]
            place = with_env_file(place, value, place) if option == "--env-file" else place
            place = replace(place, env={k: v for k, v in place.env.items() if k != value})  # -u
            if value.startswith("vllm=="):  # uv run --with vllm==0.32.0
                place = replace(place, image=value.replace("==", ":"))
    return words, place


def _in_shell(words: list[str], place: Place, named: bool) -> Iterator[Launch]:
    """`words` follow a shell's name if one is `named`. If not, the first may be a script."""
    while named and words and words[0].startswith(("-", "+")):
        if re.fullmatch(r"-\w*c\w*", words[0]) and words[1:] and words[1][:1] != "-":
            return in_script(words[1], place, words[2:])
        words = words[2 if re.fullmatch(r"[-+]\w*o", words[0]) else 1 :]
    path = "".join(words[:1])
    if named and known.INERT.match(" ".join(words)):
        return iter(())
    is_script = named or path.endswith(".sh")
    text = place.script(path) if is_script or "/" in path else None
    if text and (is_script or known.SHEBANG.match(text)):
        return in_script(text, place, words)
    why = "its script cannot be read here" if is_script else "it is not known to be harmless"
    launch = not_understood(program_of(words) if words else "a shell", why, place)
    return iter([launch._replace(signs=bool(known.SIGNS.search(" ".join(words))))])


def launches(words: Sequence[str], place: Place) -> Iterator[Launch]:
    words, place = list(words), place.deeper()
    while words and (match := ASSIGNMENT.fullmatch(words[0])):
        words, place = words[1:], place.with_env({match[1]: match[2]})
    spelt = place.bounded(_spelt(words))
    if not words or known.INERT.match(spelt):
        return
    match = next(filter(None, (table.match(spelt) for table in _FOLLOWED)), None)
    rest = words[len(match[1].split()) :] if match else words
    if not match or match.re is known.SHELL:
        yield from _in_shell(rest, place, named=bool(match))
    elif match.re is known.SERVER:
        yield Launch(_without_dynamos(rest) if "dynamo" in match[1] else tuple(rest), place)
    elif match.re is known.DOCKER_RUN:
        yield from _docker_run(rest, place)
    else:
        bare = match[1] == "sudo" and not re.search(r" (-E|--preserve-env)\b", spelt)
        inner, own = _unwrapped(rest, replace(place, env={}) if bare else place)
        found = list(launches(inner, own))
        if not found and (not inner or known.SIGNS.search(spelt)):
            found = [not_understood(f"`{match[1]}`", "its options are not known", place)]
        yield from found


def _without_dynamos(words: Sequence[str]) -> tuple[str, ...]:
    """Dynamo's worker takes vLLM's flags, and some of its own."""
    kept, keep = [], True
    for word in words:
        keep = not known.DYNAMO_FLAG.match(word) if word.startswith(("-", "$")) else keep
        if keep:
            kept.append(word)
    return tuple(kept)
