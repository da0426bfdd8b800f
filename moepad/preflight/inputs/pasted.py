"""The words after `moepad check`: a whole command, or only a model and its flags."""

import re
import shlex
from collections.abc import Sequence

from moepad.preflight.inputs.launch import docker_options, in_script, launches
from moepad.preflight.inputs.place import Launch, Place, split
from moepad.shared.errors import BadInputError

_COMMAND = re.compile(
    r"(?i:vllm)\S* serve\b|-m (vllm|dynamo)\.|(docker|podman|nerdctl) (\w+ )?run "
)
_OPERATOR = re.compile(r"&&?|\|\|?|[\d&]?>.*|[\w=./-]*;")


def docker_span(words: Sequence[str]) -> range:
    """Where the options of a `docker run` stand among the words."""
    for at, word in enumerate(words):
        if word.endswith(("docker", "podman", "nerdctl")) and "run" in words[at + 1 : at + 3]:
            start = words.index("run", at) + 1
            return range(start, len(words) - len(docker_options(words[start:])[1]))
    return range(0)


def pasted(flags: str | Sequence[str], place: Place) -> Launch:
    words = split(flags.replace("\\\n", " ")) if isinstance(flags, str) else list(flags)
    words = [word for word in words if word.strip() not in ("", "\\")]
    if not _COMMAND.search(" ".join(words)) or words[0].startswith("-"):
        return Launch(tuple(words), place)
    if words[1:] and not any(map(_OPERATOR.fullmatch, words)):
        found = list(launches(words, place))
    else:
        quoted = (w if _OPERATOR.fullmatch(w) or not words[1:] else shlex.quote(w) for w in words)
        found = list(in_script(" ".join(quoted), place))
    if len(found) != 1:
        many = "the line may start several servers: pass it with --from"
        raise BadInputError(many if found else "cannot find `vllm serve` in this command")
    return found[0]
