"""Reads and sets the `intermediate_pad` that one AiterExperts passes to AITER."""

import copy
import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from moepad.shared import fix_log
from moepad.shared.aiter_pad import declared_intermediate_pad
from moepad.shared.formats import is_a
from moepad.shared.protocols import FusedMoEExperts, MoEConfig

_swap = threading.RLock()


class _Intercepted(Exception):
    pass


@contextmanager
def _intercepting() -> Iterator[None]:
    """In this thread, AITER's op raises the pad that it is given. Other threads reach the op."""
    from vllm._aiter_ops import rocm_aiter_ops

    with _swap:
        stored, op = vars(rocm_aiter_ops)["fused_moe"], rocm_aiter_ops.fused_moe
        thread, call = threading.get_ident(), inspect.signature(op)
        if "intermediate_pad" not in call.parameters:
            raise LookupError("rocm_aiter_ops.fused_moe has no parameter intermediate_pad")

        def fused_moe(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                raise _Intercepted(call.bind(*args, **kwargs).arguments.get("intermediate_pad", 0))
            return op(*args, **kwargs)

        rocm_aiter_ops.fused_moe = staticmethod(fused_moe)
        try:
            yield
        finally:
            rocm_aiter_ops.fused_moe = stored


def requested_pad(config: MoEConfig) -> int:
    """The pad before vLLM rounds and doubles it."""
    pad: int | None = getattr(config, "intermediate_pad", None)
    if pad is not None:
        return pad
    return config.intermediate_size_per_partition - config.intermediate_size_per_partition_unpadded


def request_pad(experts: FusedMoEExperts, pad: int) -> None:
    if hasattr(experts.moe_config, "intermediate_pad"):
        # In place: some models pass the layer's config to AITER without going through `experts`.
        experts.moe_config.intermediate_pad = pad
    else:
        # Without the field, vLLM subtracts the unpadded size, which the layer must keep as it is.
        config = experts.moe_config = copy.copy(experts.moe_config)
        config.intermediate_size_per_partition_unpadded = (
            config.intermediate_size_per_partition - pad
        )


def has_aiter_experts(layer: Any) -> bool:
    return is_a(layer.quant_method.experts_cls, "AiterExperts")


def stock_experts(layer: Any) -> FusedMoEExperts:
    """The kernel that stock vLLM will build for a layer that has not loaded yet."""
    from vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe import AiterExperts

    method = layer.quant_method
    if not has_aiter_experts(layer):
        raise LookupError(f"{method.experts_cls.__name__} is no AiterExperts")
    experts: FusedMoEExperts = object.__new__(method.experts_cls)
    inspect.unwrap(AiterExperts.__init__)(
        experts, moe_config=layer.moe_config, quant_config=method.get_fused_moe_quant_config(layer)
    )
    return experts


def declared_pad(experts: FusedMoEExperts) -> int:
    """The pad that reaches AITER's op.

    Releases differ in what they round, double and drop, so this is measured: `AiterExperts.apply`
    runs on tensors without data, and is stopped as it calls the op. A subclass's own `apply` has
    needs that we cannot know, and takes its pad from the same config.
    """
    import torch
    from vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe import AiterExperts

    apply = MethodType(AiterExperts.apply, experts)
    config = experts.moe_config
    tokens = torch.empty((1, config.hidden_dim), dtype=torch.bfloat16, device="meta")
    arguments = dict.fromkeys(inspect.signature(apply).parameters)
    arguments.update(dict.fromkeys(("output", "hidden_states", "topk_weights", "topk_ids"), tokens))
    arguments.update(activation=config.activation, apply_router_weight_on_input=False)
    try:
        with _intercepting():
            apply(**arguments)
    except _Intercepted as call:
        return int(call.args[0])
    except ModuleNotFoundError as error:
        if error.name != "aiter":  # any other failed import is a vLLM that we do not know
            raise
        fix_log.logger.warning(
            "moepad: AITER is not installed, so the pad that vLLM declares to it cannot be "
            "measured. The largest that any release declares is assumed."
        )
        return declared_intermediate_pad(requested_pad(config), doubled=config.tp_size == 1)
    raise LookupError("AiterExperts.apply did not call rocm_aiter_ops.fused_moe")
