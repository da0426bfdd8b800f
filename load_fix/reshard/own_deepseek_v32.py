"""What DeepSeek-V3.2 and GLM-5 hand to a draft that reads their hidden states.

A layer leaves its last all-reduce to the next layer's norm, and vLLM takes the hidden states in
between. So the draft would get one rank's part of them. Here it gets their sum, for one more
all-reduce each. The model's own output does not pass through this.
"""

import functools
import sys
from typing import Any

from moepad.shared.fix import Function, Patch
from moepad.shared.fix_log import logger
from moepad.shared.padded_heads import padded_heads


@functools.cache
def _warn_of_partial_states() -> None:
    logger.warning(
        "moepad: the model gives its draft other hidden states than it named, so they are not "
        "summed over the TP ranks. The output is right, but fewer drafted tokens may be accepted."
    )


def _complete_hidden_states(model: Any) -> None:
    from vllm.distributed import tensor_model_parallel_all_reduce

    found: list[Any] = []

    def take(layer: Any, given: tuple[Any, ...]) -> None:
        if layer.layer_idx in model.aux_hidden_state_layers:
            _, part, residual, *_ = given
            is_first = residual is None
            found.append(
                part if is_first else tensor_model_parallel_all_reduce(part.clone()) + residual
            )

    def replace(_: Any, __: Any, output: Any) -> Any:
        complete, found[:] = list(found), []
        if not isinstance(output, tuple):
            return output
        if len(output[1]) != len(complete):
            _warn_of_partial_states()
            return output
        return output[0], complete

    for layer in model.layers[model.start_layer : model.end_layer]:
        layer.register_forward_pre_hook(take)
    model.register_forward_hook(replace)


def _defers_all_reduces(model: Any) -> bool:
    own_code = sys.modules[type(model).__module__]
    return hasattr(own_code, "fused_allreduce_rms_norm") and not getattr(
        model, "use_sequence_parallel", False
    )


def _wrap_set_layers(original: Function) -> Function:
    def set_aux_hidden_state_layers(outer: Any, *args: Any, **kwargs: Any) -> Any:
        model = outer.model
        is_padded = padded_heads(vars(outer.config)).plans
        if is_padded and not model.aux_hidden_state_layers and _defers_all_reduces(model):
            _complete_hidden_states(model)
        return original(outer, *args, **kwargs)

    return set_aux_hidden_state_layers


PATCHES = (
    Patch(
        "vllm.model_executor.models.deepseek_v2",
        "DeepseekV2ForCausalLM.set_aux_hidden_state_layers",
        _wrap_set_layers,
        ("self",),
        optional=True,
    ),
)
