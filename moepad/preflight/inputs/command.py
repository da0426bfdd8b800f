"""A model and its `vllm serve` flags, as `check` and `prove` both take them."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.flags import CommandLine, as_object, parse_command_line
from moepad.preflight.inputs.serve import Serve, read_serve, text_flag
from moepad.preflight.inputs.source import load_config
from moepad.shared.errors import BadInputError
from moepad.shared.settings import Settings


class Command(NamedTuple):
    model: str | None
    line: CommandLine
    serve: Serve

    def source(self) -> str:
        if self.model is None and "model" not in self.line.flags:
            raise BadInputError("name a model first: a folder, a config.json or a Hub id")
        return text_flag(self.line.flags, "model") if self.model is None else self.model

    def config(self) -> Json:
        flags = self.line.flags
        config = load_config(
            text_flag(flags, "hf-config-path") or self.source(),
            text_flag(flags, "revision") or None,
        )
        for key, value in as_object("hf-overrides", flags.get("hf-overrides")).items():
            # As in vLLM, an override reaches into a nested config and replaces any other table.
            nested = key != "quantization_config" and isinstance(config.get(key), dict)
            config[key] = config[key] | value if nested and isinstance(value, dict) else value
        return config


def read_command(
    model: str | os.PathLike[str] | None, flags: str | Sequence[str], env: Mapping[str, str] | None
) -> Command:
    try:
        words = shlex.split(flags) if isinstance(flags, str) else flags
    except ValueError as error:
        raise BadInputError(f"cannot split the flags: {error}") from None
    line = parse_command_line(words)
    serve = read_serve(line.flags, {**(os.environ if env is None else env), **line.variables})
    Settings.from_env(serve.env)
    return Command(None if model is None else os.fspath(model), line, serve)
