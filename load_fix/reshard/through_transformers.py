"""Has vLLM's Transformers backend place a shared expert as its MoE layer takes it to be placed.

The layer adds up the ranks' outputs, so the expert must be cut; but the backend leaves it whole if
TP does not divide it. Under sequence parallelism each rank has tokens of its own, so it must be
whole; but the backend cuts it. Both are wrong with no error.
"""

import copy
import inspect
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, ref

from moepad.load_fix.reshard import whole_mlps
from moepad.load_fix.reshard.features import UNPADDED
from moepad.load_fix.reshard.linears import is_cut
from moepad.shared import fix_log
from moepad.shared.fix import Fault, Function, ModelBuild, Patch, Stage, Step
from moepad.shared.formats import is_a
from moepad.shared.plan import PAD_DENSE
from moepad.shared.state import LayerState, remember

_FUSERS = "vllm.model_executor.models.transformers.fusers"
_blocks: "WeakKeyDictionary[Any, ref[Any]]" = WeakKeyDictionary()
"""By their shared experts."""


def _has_own_tokens(expert: Any) -> bool:
    block: Any = _blocks[expert]()
    configs = (getattr(each, "moe_config", None) for each in block.modules())
    return any(getattr(config, "is_sequence_parallel", False) for config in configs)


def _wrap_shared_experts(original: Function) -> Function:
    def shared_experts(fuser: Any, moe_block: Any, *args: Any, **kwargs: Any) -> Any:
        if (holder := original(fuser, moe_block, *args, **kwargs)) is not None:
            _blocks[holder.shared_experts] = ref(moe_block)
        return holder

    return shared_experts


def _wrap_validate(original: Function) -> Function:
    """A fuser that takes a module cuts it. `pad-dense` then pads it, or vLLM refuses its size."""
    signature = inspect.signature(original)

    def validate(fuser: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(fuser, module, *args, **kwargs)
        if module not in _blocks or "vllm_config" not in call.arguments:
            return original(*call.args, **call.kwargs)
        if not _has_own_tokens(module):
            config = call.arguments["vllm_config"] = copy.copy(call.arguments["vllm_config"])
            config.parallel_config = copy.copy(config.parallel_config)
            config.parallel_config.tensor_parallel_size = 1
        elif original(*call.args, **call.kwargs) and fix_log.is_patched(PAD_DENSE):
            remember(module, LayerState(resharded_by=PAD_DENSE))
            fix_log.took_effect(PAD_DENSE, id(module), whole_mlps.EFFECT)
            return False
        return original(*call.args, **call.kwargs)

    return validate


def _check(build: ModelBuild) -> None:
    """A model's own plan for TP outranks the fusers."""
    experts = (each for each in build.model.modules() if each in _blocks) if _blocks else ()
    if any(_has_own_tokens(each) and any(map(is_cut, each.modules())) for each in experts):
        reason = "vLLM's Transformers backend cuts the shared expert, which would be wrong"
        raise fix_log.RefusedError(
            f"moepad: {PAD_DENSE}: {reason} under sequence parallelism. Drop "
            "--enable-expert-parallel, or use --tensor-parallel-size 1."
        )


def unmended_faults(build: ModelBuild) -> Iterator[Fault]:
    """`whole_mlps` has those under sequence parallelism."""
    if build.config.parallel_config.tensor_parallel_size == 1:
        return
    if any(layer.moe_config.is_sequence_parallel for layer in build.layers):
        return
    for module in build.model.modules():
        if is_a(type(module), "SharedExpertMLP") and not any(map(is_cut, module.modules())):
            detail = "the shared expert is whole on every TP rank, and their outputs are added up"
            yield Fault(detail, f"Use {UNPADDED}", missed=True)


PATCHES = (
    Patch(
        f"{_FUSERS}.moe",
        "MoEBlockFuser.shared_experts",
        _wrap_shared_experts,
        ("self", "moe_block"),
        optional=True,
    ),
    *(
        Patch(f"{_FUSERS}.{file}", f"{name}.validate", _wrap_validate, ("self", "module"), True)
        for file, name in (("glu", "GLUFuser"), ("merged_column", "MergedColumnParallelFuser"))
    ),
)
STEP = Step(Stage.CHECK, _check)
