"""A model and its `vllm serve` flags, as `check` and `prove` both take them."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.flags import (
    CommandLine,
    as_object,
    parse_command_line,
    require_resolved,
)
from moepad.preflight.inputs.pasted import pasted
from moepad.preflight.inputs.place import Launch, Place
from moepad.preflight.inputs.serve import Serve, read_serve, text_flag
from moepad.preflight.inputs.source import load_config
from moepad.shared.errors import BadInputError
from moepad.shared.settings import Settings

# The variables whose values the rules read.
_MATTERS = re.compile(
    r"VLLM_.*(MOE|AITER|DEEP_GEMM|MARLIN|DP_SIZE|PLUGINS|INVARIANT|QUANT|LAYER_PARTITION).*"
)
_TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")


class Command(NamedTuple):
    model: str | None
    line: CommandLine
    serve: Serve
    place: Place = Place()

    def source(self) -> str:
        if self.model is None and "model" not in self.line.flags:
            raise BadInputError("name a model first: a folder, a config.json or a Hub id")
        return (
            self.place.path(text_flag(self.line.flags, "model"))
            if self.model is None
            else self.model
        )

    def config_source(self) -> str:
        return self.place.path(text_flag(self.line.flags, "hf-config-path")) or self.source()

    def config(self, load: Callable[[str, str | None], Json] = load_config) -> Json:
        flags = self.line.flags
        config = dict(load(self.config_source(), text_flag(flags, "revision") or None))
        for key, value in as_object("hf-overrides", flags.get("hf-overrides")).items():
            # As in vLLM, an override reaches into a nested config and replaces any other table.
            nested = key != "quantization_config" and isinstance(config.get(key), dict)
            if key in _TEXT_CONFIGS and not nested:
                raise BadInputError(
                    f"--hf-overrides sets '{key}', but this model's config is flat: put those "
                    "keys at the top of the overrides"
                )
            config[key] = config[key] | value if nested and isinstance(value, dict) else value
        return config


def command_of(launch: Launch, model: str | None = None) -> Command:
    if launch.problem:
        raise launch.problem
    line = parse_command_line(launch.words, launch.place.read, launch.place.exists)
    env = {**launch.place.env, **line.variables}
    for name in filter(_MATTERS.fullmatch, env):
        require_resolved(env[name], name)
    serve = read_serve(line.flags, env)
    Settings.from_env(serve.env)
    return Command(model, line, serve, launch.place)


def read_command(
    model: str | os.PathLike[str] | None, flags: str | Sequence[str], env: Mapping[str, str] | None
) -> Command:
    given = dict(os.environ if env is None else env)
    launch = pasted(flags, Place(given))
    command = command_of(launch, None if model is None else os.fspath(model))
    changed = {name: text for name, text in launch.place.env.items() if given.get(name) != text}
    return command._replace(line=command.line._replace(variables=changed | command.line.variables))
