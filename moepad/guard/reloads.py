"""Follows the weights that come after the first load."""

from typing import Any

from moepad.guard import start, verdict
from moepad.shared import fix_log
from moepad.shared.fix import Function, Patch
from moepad.shared.layers import WORKER


def _judge_reload() -> None:
    """A refusal here leaves the engine as it was, with its old weights."""
    engine = fix_log.engine
    found = [verdict.Found(*each) for each in engine.on_reload.items()]
    if left := [each for each in found if each.is_left]:
        judgement = verdict.broken(left)
        judgement = judgement._replace(words=f"this reload: {judgement.words}")
        start.enforce(judgement)
        start.announce(judgement)
    for each in found:
        if not each.is_left:
            engine.fixes[each.fix_id].needed_for = each.fault


def _wrap_layerwise(original: Function) -> Function:
    def initialize_layerwise_reload(*args: Any, **kwargs: Any) -> Any:
        _judge_reload()
        return original(*args, **kwargs)

    return initialize_layerwise_reload


def _wrap_update(original: Function) -> Function:
    def update(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        fix_log.engine.dummy_weights = False
        fix_log.changed()
        return result

    return update


PATCHES = (
    Patch(
        "vllm.model_executor.model_loader.reload.layerwise",
        "initialize_layerwise_reload",
        _wrap_layerwise,
    ),
    Patch(WORKER, "Worker.reload_weights", _wrap_update),
    Patch(WORKER, "Worker.finish_weight_update", _wrap_update),
)
