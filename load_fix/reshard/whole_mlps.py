"""Keeps an MLP whole under sequence parallelism, in the models that cut it there.

Each TP rank then has tokens of its own. So a cut shared expert gives each token only one rank's
columns, and a cut dense MLP adds up the parts of different tokens. Neither gives an error.
"""

import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

from moepad.load_fix.reshard import features
from moepad.shared import fix_log
from moepad.shared.fix import Function, Patch
from moepad.shared.layers import engine_setting
from moepad.shared.plan import PAD_DENSE
from moepad.shared.state import LayerState, remember

EFFECT = "under sequence parallelism, each rank holds the whole of an MLP that vLLM would cut"
_LINEARS = ("MergedColumnParallelLinear", "RowParallelLinear")


def _uncut(linear_class: Callable[..., Any], changed: list[Any]) -> Function:
    def build(*args: Any, **kwargs: Any) -> Any:
        linear = linear_class(*args, **kwargs | {"disable_tp": True})
        if not kwargs.get("disable_tp"):
            changed.append(linear)
        return linear

    return build


def _wrap_block(original: Function) -> Function:
    """The block's only parallel linear layers are those of the MLP."""

    def init(block: Any, *args: Any, **kwargs: Any) -> None:
        if not engine_setting("parallel_config.use_sequence_parallel_moe"):
            original(block, *args, **kwargs)
            return
        file, changed = sys.modules[original.__module__], list[Any]()
        uncut: dict[str, Any] = {name: _uncut(getattr(file, name), changed) for name in _LINEARS}
        with mock.patch.multiple(file, **uncut):
            original(block, *args, **kwargs)
        if not changed:
            return
        features.require_plain_server(PAD_DENSE, "vLLM cuts an MLP that must be whole")
        fix_log.entries[PAD_DENSE].committed = True
        if hasattr(block, "experts") and not block.experts.moe_config.is_sequence_parallel:
            fix_log.unrecognised(PAD_DENSE, f"{type(block).__name__} is not sequence-parallel")
        for linear in changed:
            remember(linear, LayerState(resharded_by=PAD_DENSE))
        fix_log.took_effect(PAD_DENSE, id(block), EFFECT)

    return init


PATCHES = tuple(
    Patch(f"vllm.{file}", f"{block}.__init__", _wrap_block, optional=True)
    for file, block in (
        ("model_executor.models.qwen3_moe", "Qwen3MoeSparseMoeBlock"),
        ("model_executor.models.k2_horizon", "K2HorizonSparseMoeBlock"),
        ("models.glm5next.nvidia.model", "Glm5NextMLP"),  # only vLLM 0.30 has it there
    )
)
