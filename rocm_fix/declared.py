"""Reads and sets the `intermediate_pad` that one AiterExperts passes to AITER."""

import copy
import inspect
from typing import Any

from moepad.shared.aiter_pad import declared_intermediate_pad


class _Intercepted(Exception):
    pass


def _intercept(*_: Any, intermediate_pad: int = 0, **__: Any) -> None:
    raise _Intercepted(intermediate_pad)


def requested_pad(config: Any) -> int:
    """The pad before vLLM rounds and doubles it."""
    pad: int | None = getattr(config, "intermediate_pad", None)
    if pad is not None:
        return pad
    allocated: int = config.intermediate_size_per_partition
    return allocated - int(config.intermediate_size_per_partition_unpadded)


def request_pad(experts: Any, pad: int) -> None:
    if hasattr(experts.moe_config, "intermediate_pad"):
        # In place: some models pass the layer's config to AITER without going through `experts`.
        experts.moe_config.intermediate_pad = pad
    else:
        # Without the field, vLLM subtracts the unpadded size, which the layer must keep as it is.
        config = experts.moe_config = copy.copy(experts.moe_config)
        config.intermediate_size_per_partition_unpadded = (
            config.intermediate_size_per_partition - pad
        )


def declared_pad(experts: Any) -> int:
    """Runs vLLM's own code on tensors without data, up to the call of AITER's op.

    Releases differ in what they round, double and drop, so this is measured, not predicted.
    """
    import torch
    from vllm._aiter_ops import rocm_aiter_ops

    config = experts.moe_config
    tokens = torch.empty((1, config.hidden_dim), dtype=torch.bfloat16, device="meta")
    arguments = dict.fromkeys(inspect.signature(experts.apply).parameters)
    arguments.update(dict.fromkeys(("output", "hidden_states", "topk_weights", "topk_ids"), tokens))
    arguments.update(activation=config.activation, apply_router_weight_on_input=False)
    op = vars(rocm_aiter_ops)["fused_moe"]
    rocm_aiter_ops.fused_moe = staticmethod(_intercept)
    try:
        experts.apply(**arguments)
    except _Intercepted as call:
        return int(call.args[0])
    except ImportError:
        # No AITER to import its enums from: assume the largest pad that any release declares.
        return declared_intermediate_pad(requested_pad(config), doubled=config.tp_size == 1)
    finally:
        rocm_aiter_ops.fused_moe = op
    raise LookupError("AiterExperts.apply did not call rocm_aiter_ops.fused_moe")
