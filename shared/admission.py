"""Lets the plugin pad an architecture that is on no list, once `moepad prove` has passed it here.

A pass is an empty file in vLLM's cache, named for all that the proof holds for. The front end looks
for it, and marks the model's config, which takes the answer to the workers.
"""

import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from moepad.shared.live_config import prove_arguments
from moepad.shared.proof_key import proof_key, variables

_MARK = "moepad_admitted_by"
_CACHE = "VLLM_CACHE_ROOT"
# They do not change how a layer is cut, or the proof does not run with them.
_OTHER_FLAGS = (
    *("pipeline-parallel-size", "nnodes", "all2all-backend", "enable-eplb", "eplb-config"),
    *("enable-lora", "block-size"),
)


class _Mark(str):
    """A copy or a pickle of a config keeps this type. A config.json that was saved with a mark, and
    may have come from another install, gives plain text."""


@dataclass
class _ThisProcess:
    assumed: bool | None = None
    """In the proof's own processes: the answer to take in place of the cache's."""
    prove_now: Callable[[Any], object] | None = None
    """Under VLLM_MOEPAD_GUARD=prove: runs the proof for a VllmConfig."""


this_process = _ThisProcess()


def _folder(config: Any) -> Path:
    from vllm import envs

    architecture = quote(config.model_config.architecture, safe="")
    return Path(envs.VLLM_CACHE_ROOT, "moepad", f"admitted-{architecture}").absolute()


def _pass_of(config: Any) -> Path:
    return _folder(config) / proof_key(config, _OTHER_FLAGS)


def _has_passed(config: Any) -> bool:
    """Most servers have no such folder, and so never pay for the key."""
    return os.path.isdir(_folder(config)) and os.path.isfile(_pass_of(config))


def admitted_by(model: Any) -> Path | None:
    """Given a ModelConfig, the file of the pass that it is padded under."""
    mark = vars(model.hf_text_config).get(_MARK)
    return Path(mark) if isinstance(mark, _Mark) else None


def admit_if_proved(config: Any, models: list[Any], is_needed: bool) -> None:
    """Marks the ModelConfigs of a VllmConfig. `is_needed` says that vLLM would refuse them."""
    passed = this_process.assumed
    if passed is None:
        passed = _has_passed(config)
        if is_needed and this_process.prove_now and not passed:
            this_process.prove_now(config)
            passed = _has_passed(config)
    if passed:
        mark = _Mark(_pass_of(config))
        for model in models:
            setattr(model.hf_text_config, _MARK, mark)


def how_to_admit(config: Any) -> str:
    """The sentence of a refusal that gives the command, for a VllmConfig."""
    own = variables() | {name: os.environ[name] for name in (_CACHE,) if name in os.environ}
    words = [*(f"{name}={shlex.quote(value)}" for name, value in own.items()), "moepad prove"]
    with suppress(ValueError):  # a flag that no command line can hold
        words.append(shlex.join(prove_arguments(config)))
    return f"It is padded once this has passed here: `{' '.join(words)}`"
