"""sequence-parallel-row: give every TP rank the token of a one-token step, not a padding row.

Under sequence parallelism a decoder layer leaves each rank its part of the batch, and what follows
tells a part from the whole by its number of rows. In a step of one token both have one row, so the
later ranks take their padding for the token. Here the layer then returns the whole, as is assumed.

vLLM's compiled graph is traced once, on a large batch, and so has neither the fault nor this code.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from moepad.shared import fix_log
from moepad.shared.fix import Fault, Fix, ModelBuild, Stage, Step

_ID = "sequence-parallel-row"
_GUESS = "input_is_sequence_parallel"
_SWITCHES = ("use_sequence_parallel_moe", "use_attn_reduce_scatter_for_moe")
_EFFECT = "in a step of one token under sequence parallelism, every TP rank gets that token's row"


def _guesses_from_rows(layer: Any) -> bool:
    """A layer that vLLM has mended is told, and has no such variable of its own."""
    if not any(vars(layer).get(name) for name in _SWITCHES):
        return False
    forward = inspect.unwrap(type(layer).forward)
    is_told = _GUESS in inspect.signature(forward).parameters
    return _GUESS in forward.__code__.co_varnames and not is_told


def _share_the_token(layer: Any, args: Any, kwargs: Any, output: Any) -> Any:
    positions = kwargs["positions"] if "positions" in kwargs else args[0]
    if positions.shape[-1] != 1:
        return output
    import torch
    from vllm.distributed import tensor_model_parallel_all_gather

    both = tensor_model_parallel_all_gather(torch.cat(output), 0)  # the first rank's come first
    return both[:1], both[1:2]


def _hook_layers(build: ModelBuild) -> None:
    for layer in filter(_guesses_from_rows, build.model.modules()):
        layer.register_forward_hook(_share_the_token, with_kwargs=True)
        if not build.config.compilation_config.mode:
            fix_log.took_effect(_ID, id(layer), _EFFECT)


def _mend(build: ModelBuild) -> None:
    fix_log.decide(_ID, _hook_layers, build)


def _faults(build: ModelBuild) -> Iterator[Fault]:
    if (
        any(map(_guesses_from_rows, build.model.modules()))
        and not build.config.compilation_config.mode
    ):
        detail = "every TP rank but the first takes a padding row for the token of a one-token step"
        yield Fault(detail, "Let vLLM compile the model, or use TP or DP alone")


FIX = Fix(
    id=_ID,
    symptom="with TP, DP and expert parallelism together, a server that is not compiled writes "
    "wrong text with no error whenever it decodes a single request",
    upstream="https://github.com/vllm-project/vllm/pull/50691",
    retirement="vLLM tells each decoder layer whether its input is a rank's part of the batch "
    "(0.36.0 and later)",
    patches=(),
    faults=_faults,
    steps=(Step(Stage.MEND, _mend),),
)
