"""Finds the `vllm serve` in a command, through Docker, shells and whatever else wraps it."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from moepad.preflight.inputs.place import ASSIGNMENT, Launch, Place, split
from moepad.preflight.inputs.shell import Script
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError

ENGINES = ("docker", "podman", "nerdctl")
_SHELLS = ("sh", "bash", "dash", "zsh", "ash")
# They mention a command without starting it.
_TALKERS = ("echo", "printf", "grep", "pgrep", "pkill", "man", "logger", "log", "cat", ":")
_SERVERS = re.compile(r"vllm\.entrypoints\.(\w+\.)*(api_server|grpc_server)(\.entry)?")
_VLLM_IMAGE = re.compile(r"(?!.*(router|exporter|proxy|operator|gateway)).*vllm", re.IGNORECASE)
_VLLM_FLAG = re.compile(r"--(tensor.parallel.size|gpu.memory.utilization|max.model.len)\b")
_DOCKER_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy|use-api-socket|env-host)"
)
_OPERATORS = ("&&", ";", "||", "|", "&")
_DEEPEST = 8


def is_vllm_image(image: str | None) -> bool:
    return _VLLM_IMAGE.match(image or "") is not None


def _docker_options(words: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """The options of `docker run` with their values, and the words from the image on."""
    options, rest = [], list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        name, equals, value = word.partition("=")
        if not word.startswith("--") and len(name) > 2 and word[1] in "evpwum":
            name, value = word[:2], word[2:]
        elif not equals and not _DOCKER_SWITCH.fullmatch(word):
            value = rest.pop(0) if rest else ""
        options.append((name, value))
    return options, rest


def docker_span(words: Sequence[str]) -> range:
    """Where the options of a `docker run` stand among the words."""
    for at, word in enumerate(words):
        if os.path.basename(word) in ENGINES and "run" in words[at + 1 : at + 3]:
            start = words.index("run", at) + 1
            return range(start, len(words) - len(_docker_options(words[start:])[1]))
    return range(0)


def mounted(volumes: Sequence[str]) -> dict[str, str]:
    """From `source:target[:mode]`."""
    parts = (volume.split(":") for volume in volumes)
    return {each[1]: each[0] for each in parts if len(each) > 1}


def _docker_run(words: Sequence[str], host: Place, depth: int) -> Iterator[Launch]:
    options, rest = _docker_options(words)
    if not rest:
        raise BadInputError("`docker run` names no image")
    place, entrypoint = Place(folder=host.folder, doubts=host.doubts), None
    own: dict[str, str] = {}
    volumes = [value for name, value in options if name in ("-v", "--volume")]
    for name, value in options:
        if name in ("-e", "--env"):
            variable, equals, text = value.partition("=")
            own |= (
                {variable: text if equals else host.env[variable]}
                if equals or variable in host.env
                else {}
            )
        elif name == "--env-file":
            place = place.with_env_file(value)
        elif name == "--entrypoint":
            entrypoint = [value] * bool(value)
        elif name == "--mount":
            spec = dict(part.partition("=")[::2] for part in value.split(","))
            target = spec.get("target") or spec.get("dst") or spec.get("destination")
            volumes.append(f"{spec.get('source') or spec.get('src')}:{target}")
    if rest[0].startswith("$") and rest[1:2] and is_vllm_image(rest[1]):
        raise BadInputError(f"cannot resolve {plain(rest[0])} among the options of `docker run`")
    place = replace(place.with_env(own), image=rest[0], mounts=mounted(volumes), gpus=host.gpus)
    yield from in_container(entrypoint, rest[1:], place, depth + 1)


def in_container(
    entrypoint: Sequence[str] | None, arguments: Sequence[str], place: Place, depth: int = 0
) -> Iterator[Launch]:
    """`entrypoint` is None for the image's own, which in vLLM's images is `vllm serve`."""
    words = [*(entrypoint or ()), *arguments]
    found = list(launches(words, place, depth))
    if found:
        yield from found
        return
    has_flags = any(map(_VLLM_FLAG.match, words)) and "sglang" not in f"{place.image} {words}"
    if not is_vllm_image(place.image) and not has_flags:
        return
    program = os.path.basename(words[0]) if words else ""
    if (
        entrypoint is None
        and words
        and program not in (*_SHELLS, "sleep", "ray", "python", "python3")
    ):
        yield Launch(tuple(words[program == "serve" :]), place)
    elif not re.search(r"\b(ray start|sleep|download|vllm bench)\b", " ".join(words)) or has_flags:
        command = plain(" ".join(words), 100) or "its image's own command"
        yield Launch((), place, problem=f"cannot find `vllm serve` in {command}")


def in_script(
    source: bytes, place: Place, arguments: Sequence[str] | None = None, depth: int = 0
) -> Iterator[Launch]:
    for words, own, line in Script(place, arguments).commands(source):
        try:
            found = list(launches(words, own, depth + 1))
        except BadInputError as error:
            found = [Launch((), own, problem=str(error))]
        yield from (launch._replace(name=f"line {line}") for launch in found)


def _through_shell(words: Sequence[str], place: Place, depth: int) -> Iterator[Launch]:
    """`words` follow the shell's name."""
    rest, inline = list(words), False
    while rest and rest[0].startswith(("-", "+")):
        option = rest.pop(0)
        inline = inline or bool(re.fullmatch(r"-\w*c\w*", option))
        if re.fullmatch(r"[-+]\w*o", option):
            del rest[:1]
    if rest and inline:
        yield from in_script(rest[0].encode(errors="replace"), place, rest[1:], depth)
    elif rest and (rest[0] in place.files or os.path.isfile(place.path(rest[0]))):
        yield from in_script(place.read(rest[0]), place, rest, depth)


def launches(words: Sequence[str], place: Place, depth: int = 0) -> Iterator[Launch]:
    """Whatever comes first is taken for a wrapper, such as `exec`, `env`, `sudo` or `uv run`."""
    if depth > _DEEPEST:
        raise BadInputError("the command is wrapped too deeply to follow")
    if not words or os.path.basename(words[0]) in _TALKERS:
        return
    for at, word in enumerate(words):
        program, rest, before = (
            os.path.basename(word),
            list(words[at + 1 :]),
            words[at - 1] * (at > 0),
        )
        if match := ASSIGNMENT.fullmatch(word):
            place = place.with_env({match[1]: match[2]})
            if match[1] == "vllm" and match[2].startswith("="):  # uv run --with vllm==0.32.0
                place = replace(place, image=f"vllm:{match[2][1:]}")
        elif before in ("-u", "--unset") and "env" in map(os.path.basename, words[:at]):
            place = replace(place, env={k: v for k, v in place.env.items() if k != word})
        elif word == "-i" and os.path.basename(before) == "env":
            place = replace(place, env={})
        elif before == "--env-file":
            place = place.with_env_file(word)
        elif program in ENGINES and "run" in rest[:2]:
            yield from _docker_run(rest[rest.index("run") + 1 :], place, depth)
            return
        elif rest[:1] == ["serve"] and re.fullmatch(
            r"vllm(\.entrypoints\.cli\.main)?|\$.*VLLM.*", program
        ):
            yield Launch(tuple(rest[1:]), place)
            return
        elif before == "-m" and _SERVERS.fullmatch(word):
            yield Launch(tuple(rest), place)
            return
        elif program in _SHELLS and not before.startswith("--"):
            yield from _through_shell(rest, place, depth)
            return
        elif program == "eval" and at == 0:
            yield from _through_shell(["-c", " ".join(rest)], place, depth)
            return
        elif word.endswith(".sh") and before in ("", "exec", "nohup"):
            yield from _through_shell(words[at:], place, depth)
            return


def pasted(flags: str | Sequence[str], place: Place) -> Launch:
    """A line that may be a whole command, or only a model and its flags."""
    if isinstance(flags, str):
        words = split(flags.replace("\\\n", " "))
    else:
        words = [word for word in flags if word.strip() not in ("", "\\")]
    if len(words) == 1 and re.search(r"\s(serve|run|-m)\s", words[0]):
        found = list(in_script(words[0].encode(errors="replace"), place))
    else:
        found, command = [], list[str]()
        for word in (*words, ";"):
            ends = word in _OPERATORS or (word.endswith(";") and command[:1] == ["export"])
            command += [word.removesuffix(";")] * (word not in _OPERATORS) if ends else [word]
            if ends and command[:1] == ["export"]:
                place = place.with_env(dict(w.partition("=")[::2] for w in command if "=" in w))
            elif ends:
                own = takewhile(lambda each: not re.match(r"[\d&]?>", each), command)
                found += launches(list(own), place)
            command = [] if ends else command
    if len(found) > 1:
        raise BadInputError("the line starts several servers: pass it with --from")
    if found and found[0].problem:
        raise BadInputError(found[0].problem)
    if not found and docker_span(words):
        raise BadInputError("cannot find `vllm serve` in this `docker run`")
    return found[0] if found else Launch(tuple(words), place)
