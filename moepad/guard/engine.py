"""The engine core keeps its workers' statuses, so that a scrape seldom has to interrupt them."""

import time
from types import ModuleType
from typing import Any

from moepad.shared.fix import Function, Patch
from moepad.shared.worker_rpc import METHOD, turn_to_engine

CORE = "vllm.v1.engine.core"
_KEPT = "_moepad_statuses"
OLDEST = 60.0
"""In seconds. Only what no call announces can be this old: a lazily loaded adapter, or a peer."""


def _statuses(core: Any) -> list[dict[str, Any]]:
    # Local, so that it is sent by value, to workers that may lack the plugin. It must not raise:
    # the executor would leave the other workers' replies in their queues.
    def ask(worker: Any) -> Any:
        try:
            return worker.moepad_status()
        except Exception:
            return None

    asked, statuses = vars(core).get(_KEPT, (-OLDEST, []))
    if not statuses or time.monotonic() - asked >= OLDEST:
        statuses = core.model_executor.collective_rpc(ask)
        setattr(core, _KEPT, (time.monotonic(), statuses))
    return [status for status in statuses if status]


def offer(core: ModuleType) -> None:
    """Adds our method to the class, since a spawned engine loads its plugins while it is being
    constructed."""
    if hasattr(core, "EngineCore"):
        setattr(core.EngineCore, METHOD, _statuses)


def _forgetting(original: Function) -> Function:
    def call(core: Any, *args: Any, **kwargs: Any) -> Any:
        vars(core).pop(_KEPT, None)
        turn_to_engine(core.vllm_config)
        return original(core, *args, **kwargs)

    return call


PATCHES = (
    # Reloads and weight updates all come through here. No step of the model does.
    Patch(CORE, "EngineCore.collective_rpc", _forgetting),
    Patch(CORE, "EngineCore.add_lora", _forgetting, optional=True),
)
