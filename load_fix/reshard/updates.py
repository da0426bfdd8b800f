"""Refuses an update in the kernel's format, where it could be stock vLLM's and still fit.

Such tensors are sharded already, and are copied straight into the parameters. Nothing in them says
which columns or experts they hold.
"""

import functools
import inspect
from typing import Any

from moepad.shared import fix_log
from moepad.shared.expert_shares import PAD_EXPERTS
from moepad.shared.fix import Function, Patch
from moepad.shared.layers import WORKER, routed_layers
from moepad.shared.state import state_of

_SWITCH = "is_checkpoint_format"


def _require_other_shapes(model: Any) -> None:
    for layer in routed_layers(model):
        if (state := state_of(layer.moe_config)).fits_stock or state.spare_experts:
            raise fix_log.RefusedError(
                f"moepad: {state.resharded_by or PAD_EXPERTS}: {layer.layer_name} is not sharded "
                "as stock vLLM shards it, but would take stock's tensors with no error. So an "
                "update in the kernel's format is refused, and the weights stay as they were. Send "
                f"them as the checkpoint has them ({_SWITCH}=True)."
            )


def _wrap(name: str, original: Function) -> Function:
    def update(worker: Any, *args: Any, **kwargs: Any) -> Any:
        # Some releases' worker only passes its arguments on to its model runner.
        named = _SWITCH in inspect.signature(original).parameters
        target = functools.partial(original, worker) if named else None
        if target := target or getattr(worker.model_runner, name, None):
            given = inspect.signature(target).bind(*args, **kwargs).arguments
            if not given.get(_SWITCH, kwargs.get(_SWITCH, True)):
                _require_other_shapes(worker.get_model())
        return original(worker, *args, **kwargs)

    return update


PATCHES = tuple(
    Patch(WORKER, f"Worker.{name}", functools.partial(_wrap, name), optional=True)
    for name in ("reload_weights", "start_weight_update")
)
