"""Has vLLM's Transformers backend cut a shared expert that TP does not divide.

It would leave the whole on every rank, and still add up the ranks' outputs. Once it is cut,
`pad-dense` pads it, or else vLLM refuses its size.
"""

import copy
from typing import Any
from weakref import WeakSet

from moepad.shared.fix import Function, Patch

_FUSERS = "vllm.model_executor.models.transformers.fusers"
_summed: "WeakSet[Any]" = WeakSet()


def _wrap_shared_experts(original: Function) -> Function:
    def shared_experts(*args: Any, **kwargs: Any) -> Any:
        if (holder := original(*args, **kwargs)) is not None:
            _summed.add(holder.shared_experts)
        return holder

    return shared_experts


def _wrap_validate(original: Function) -> Function:
    def validate(fuser: Any, module: Any, config: Any) -> Any:
        parallel = getattr(config, "parallel_config", None)
        if module in _summed and parallel and not parallel.use_sequence_parallel_moe:
            config = copy.copy(config)
            config.parallel_config = copy.copy(parallel)
            config.parallel_config.tensor_parallel_size = 1
        return original(fuser, module, config)

    return validate


PATCHES = (
    Patch(f"{_FUSERS}.moe", "MoEBlockFuser.shared_experts", _wrap_shared_experts, optional=True),
    Patch(f"{_FUSERS}.glu", "GLUFuser.validate", _wrap_validate, ("self", "module"), optional=True),
)
