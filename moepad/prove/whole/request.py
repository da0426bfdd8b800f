"""The operator's model and draft, and their flags as the arguments of vLLM's `LLM`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moepad.preflight.inputs.command import Command
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.flags import as_object, json_or_text
from moepad.preflight.inputs.hub import fetch
from moepad.preflight.inputs.layout import Layout
from moepad.preflight.inputs.serve import text_flag
from moepad.preflight.inputs.source import CONFIG, load_config
from moepad.prove.request import ENGINE_FLAGS, with_fewer_experts

_RANKS_FLAGS = ("enable-expert-parallel", "expert-placement-strategy", "all2all-backend")


@dataclass(frozen=True)
class Source:
    """A checkpoint, of which at least the config is on this machine."""

    config: Json
    file: Path
    hub_id: str = ""
    revision: str | None = None

    @property
    def folder(self) -> Path | None:
        """None for a config that stands alone."""
        return self.file.parent if self.file.name == CONFIG else None


@dataclass(frozen=True)
class WholeRequest:
    model: Source
    fewer_experts: Json
    """The model's config, with as few experts as the routing and the layout allow."""
    layout: Layout
    settings: dict[str, Any] = field(default_factory=dict)
    """Of both engines."""
    parallel: dict[str, Any] = field(default_factory=dict)
    """Of the engine that has the asked layout."""
    draft: Source | None = None
    """A draft that has a checkpoint of its own."""
    hf_overrides: Json = field(default_factory=dict)
    """They are in the model's config already."""


def _source(name: str, revision: str | None, config: Json) -> Source:
    path = Path(os.path.expanduser(name))
    if os.path.exists(path):
        return Source(config, (path / CONFIG if path.is_dir() else path).absolute())
    cached = fetch(name, CONFIG, revision)
    assert cached, "the config has just been read"
    return Source(config, cached, name, revision)


def _arguments(flags: Json, names: tuple[str, ...]) -> dict[str, Any]:
    return {name.replace("-", "_"): json_or_text(flags[name]) for name in names if name in flags}


def make_whole_request(command: Command) -> WholeRequest:
    flags, layout = command.line.others | command.line.flags, command.serve.layout
    config, settings = command.config(), _arguments(flags, ENGINE_FLAGS)
    model = _source(command.config_source(), text_flag(flags, "revision") or None, config)
    draft = None
    if speculative := as_object("speculative-config", flags.get("speculative-config")):
        settings["speculative_config"] = speculative = dict(speculative)
        name, revision = speculative.get("model"), speculative.pop("revision", None)
        if name == command.source():
            del speculative["model"]
        elif name and speculative.get("method") not in ("ngram", "ngram_gpu", "suffix"):
            draft = _source(name, revision, load_config(name, revision))
    parallel = _arguments(flags, _RANKS_FLAGS) | {
        "tensor_parallel_size": layout.tp,
        "data_parallel_size": layout.dp,
        "prefill_context_parallel_size": layout.pcp,
    }
    overrides = as_object("hf-overrides", flags.get("hf-overrides"))
    fewer = with_fewer_experts(config, command.serve)
    return WholeRequest(model, fewer, layout, settings, parallel, draft, overrides)
