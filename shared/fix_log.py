"""What each fix has done in this process, and the log lines that say so."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from moepad.shared.registry import FIX_IDS
from moepad.shared.settings import STRICT, Settings

# Only loggers under `vllm.` print INFO in a server.
logger = logging.getLogger("vllm.moepad")

T = TypeVar("T")


class RefusedError(RuntimeError):
    """The engine must not start like this."""


@dataclass
class Entry:
    hook: str = "not-loaded"
    """not-loaded, disabled, installed or unrecognised. Installed does not mean it took effect."""
    problem: str = ""
    layers: set[Hashable] = field(default_factory=set)
    effects: list[str] = field(default_factory=list)
    patched: bool = False
    """Whether its wrappers are at work, as they still are after one layer that it cannot read."""
    committed: bool = False
    """Whether it has lifted one of vLLM's checks or changed a size. Any doubt then stops vLLM."""


entries = {fix_id: Entry() for fix_id in FIX_IDS}
zero_fill: dict[str, str] = {}
"""The latest finding for each checked layer: clean, dummy, or the dirty tensors."""
padding_bytes: dict[str, int] = {}
"""What each loaded MoE layer spends on padding."""
guard: dict[str, Any] = {"verdict": "not-run", "findings": [], "proof": "not-run"}
listeners: list[Callable[[], None]] = []


def changed() -> None:
    for listener in listeners:
        listener()


def note_zero_fill(layer_name: str, finding: str) -> None:
    zero_fill[layer_name] = finding
    changed()


def took_effect(fix_id: str, layer: Hashable, message: str) -> None:
    """Count `layer` as mended. Layers of the same sizes share one log line."""
    entry = entries[fix_id]
    if layer in entry.layers and message in entry.effects:
        return
    entry.layers.add(layer)
    if message not in entry.effects:
        entry.effects.append(message)
        logger.info("moepad: %s took effect: %s", fix_id, message)
    changed()


def is_installed(fix_id: str) -> bool:
    return fix_id in entries and entries[fix_id].hook == "installed"


def is_patched(fix_id: str) -> bool:
    return fix_id in entries and entries[fix_id].patched


def forget_effects() -> None:
    """For a process that builds one model after another, and reports on each by itself."""
    for entry in entries.values():
        entry.layers.clear()
        entry.effects.clear()
        entry.committed = False
    zero_fill.clear()
    padding_bytes.clear()


def warn_or_refuse(message: str) -> None:
    if Settings.from_env().strict:
        raise RefusedError(f"moepad: {message} Refused, because {STRICT}=1.")
    logger.warning("moepad: %s", message)


def unrecognised(fix_id: str, problem: str) -> None:
    entry = entries[fix_id]
    repeated = entry.problem == problem
    entry.hook, entry.problem = "unrecognised", problem
    changed()
    if entry.committed:
        raise RefusedError(
            f"moepad: {fix_id} has changed this model's sizes and cannot follow that through: "
            f"{problem}. Use a layout that stock vLLM takes, such as --enable-expert-parallel."
        )
    if not repeated or Settings.from_env().strict:
        warn_or_refuse(f"{fix_id} is NOT applied: {problem}. Run `moepad status`.")


def decide(fix_id: str, question: Callable[..., T], *args: Any) -> T | None:
    """The answer to a question that reads vLLM's objects, or None and `unrecognised`.

    A vLLM may keep the functions that a fix wraps and rename the fields that it reads. That must
    not stop a model that the fix has left alone. The question must leave nothing half-changed.
    """
    try:
        return question(*args)
    except RefusedError:
        raise
    except Exception as error:
        problem = f"it cannot read this vLLM's MoE layer ({error!r})"
    unrecognised(fix_id, problem)
    return None


def snapshot() -> dict[str, Any]:
    return {
        "fixes": [
            {
                "id": fix_id,
                "hook": entry.hook,
                "problem": entry.problem,
                "layers": len(entry.layers),
                "effects": list(entry.effects),
            }
            for fix_id, entry in entries.items()
        ],
        "zero_fill": dict(zero_fill),
        "padding_bytes": sum(padding_bytes.values()),
        "guard": dict(guard),
    }
