"""Keeps an MLP whole under sequence parallelism, in the models that cut it there.

Each TP rank then has tokens of its own. So a cut shared expert gives each token only one rank's
columns, and a cut dense MLP adds up the parts of different tokens. Neither gives an error.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from moepad.load_fix.reshard import features
from moepad.load_fix.reshard.linears import is_cut
from moepad.shared import fix_log
from moepad.shared.fix import Fault, Function, ModelBuild, Patch
from moepad.shared.layers import engine_setting
from moepad.shared.plan import PAD_DENSE
from moepad.shared.state import LayerState, remember

EFFECT = "under sequence parallelism, each rank holds the whole of an MLP that vLLM would cut"
_GATHERS = "shard_sequence_parallel"
_LINEARS = ("MergedColumnParallelLinear", "RowParallelLinear")
_BLOCKS = {
    "model_executor.models.qwen3_moe": "Qwen3MoeSparseMoeBlock",
    "model_executor.models.k2_horizon": "K2HorizonSparseMoeBlock",
    "models.glm5next.nvidia.model": "Glm5NextMLP",  # only vLLM 0.30 has it there
}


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
        fix_log.commit(PAD_DENSE)
        if hasattr(block, "experts") and not block.experts.moe_config.is_sequence_parallel:
            fix_log.unrecognised(PAD_DENSE, f"{type(block).__name__} is not sequence-parallel")
        for linear in changed:
            remember(linear, LayerState(resharded_by=PAD_DENSE))
        fix_log.took_effect(PAD_DENSE, id(block), EFFECT)

    return init


def _mlps_with_own_tokens(build: ModelBuild) -> Iterator[Any]:
    """The blocks that are known to have one, and any model's shared experts."""
    for module in build.model.modules():
        if type(module).__name__ in _BLOCKS.values():
            yield module
        elif getattr(module, "routed_experts", None) in build.layers:
            shared = getattr(module.shared_experts, "_layer", None)
            if shared is not None and module.moe_config.is_sequence_parallel:
                yield shared


def unmended_faults(build: ModelBuild) -> Iterator[Fault]:
    if not (build.layers and build.config.parallel_config.use_sequence_parallel_moe):
        return
    # vLLM marks an MLP that gathers the tokens first, and so may be cut.
    mlps = (x for x in _mlps_with_own_tokens(build) if not getattr(x, _GATHERS, False))
    if any(is_cut(each) for mlp in mlps for each in mlp.modules()):
        detail = "under sequence parallelism TP cuts an MLP, whose ranks have different tokens"
        yield Fault(detail, "Use TP or DP alone", missed=True)


PATCHES = tuple(
    Patch(f"vllm.{file}", f"{block}.__init__", _wrap_block, optional=True)
    for file, block in _BLOCKS.items()
)
