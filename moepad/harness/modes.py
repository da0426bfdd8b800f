"""The ways to call a layer: eagerly, under Inductor, and from a captured graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import torch

from moepad.harness.poison import poisoned

Call = Callable[[torch.Tensor, torch.Tensor, tuple[int, ...]], torch.Tensor]
"""Hidden states, router logits and every DP rank's token count, to the layer's output."""


class Runnable(Protocol):
    config: Any
    device: torch.device
    runner: Any


@contextmanager
def step(layer: Runnable, tokens: tuple[int, ...]) -> Iterator[None]:
    from vllm.forward_context import set_forward_context

    mine = tokens[layer.config.parallel_config.data_parallel_rank]
    across = torch.tensor(tokens, dtype=torch.int32, device="cpu") if len(tokens) > 1 else None
    with set_forward_context(None, layer.config, num_tokens=mine, num_tokens_across_dp=across):
        yield


def _direct(layer: Runnable, function: Callable[..., torch.Tensor]) -> Call:
    def call(states: torch.Tensor, logits: torch.Tensor, tokens: tuple[int, ...]) -> torch.Tensor:
        with step(layer, tokens), poisoned(layer.device):
            return function(states, logits)

    return call


def eager(layer: Runnable) -> Call:
    return _direct(layer, layer.runner)


def compiled(layer: Runnable) -> Call:
    """One graph for all batch sizes, with Inductor's size and stride assertions on."""
    options: dict[str, Any] = {"size_asserts": True, "fx_graph_cache": False}
    if layer.device.type == "cpu":
        # Call ATen for the pad and the slice, so that no C++ compiler is needed.
        options |= {"fallback_by_default": True, "cpp.vec_isa_ok": False}
    function = torch.compile(layer.runner, fullgraph=True, options=options)

    def dynamic(states: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        torch._dynamo.maybe_mark_dynamic(states, 0)
        torch._dynamo.maybe_mark_dynamic(logits, 0)
        result: torch.Tensor = function(states, logits)
        return result

    return _direct(layer, dynamic)


def opchecked(layer: Runnable) -> Call:
    """Eager, with `torch.library.opcheck` on the very call that the runner makes."""
    op = layer.runner._forward_entry

    def checked(*args: Any) -> Any:
        torch.library.opcheck(op.default, args, test_utils=("test_schema", "test_faketensor"))
        return op(*args)

    def call(states: torch.Tensor, logits: torch.Tensor, tokens: tuple[int, ...]) -> torch.Tensor:
        from vllm.forward_context import get_forward_context

        layer.runner._forward_entry = checked
        try:
            with step(layer, tokens):
                # Without this list the op gets the layer's name, so it can be called repeatedly.
                get_forward_context().all_moe_layers = None
                result: torch.Tensor = layer.runner(states, logits)
                return result
        finally:
            layer.runner._forward_entry = op

    return call


def graphed(layer: Runnable) -> Call:
    """Captured on zeros and replayed on the real input. A host sync would fail the capture."""
    from vllm.distributed.parallel_state import get_world_group, graph_capture

    def call(states: torch.Tensor, logits: torch.Tensor, tokens: tuple[int, ...]) -> torch.Tensor:
        static_states, static_logits = torch.zeros_like(states), logits.flip(-1)
        with step(layer, tokens):
            layer.runner(static_states, static_logits)  # lazy set-up must not be captured
        graph = torch.cuda.CUDAGraph()
        alone = not torch.distributed.is_initialized() or get_world_group().world_size == 1
        with (
            nullcontext() if alone else graph_capture(layer.device) as context,
            step(layer, tokens),
            torch.cuda.graph(graph, stream=context and context.stream),
        ):
            output: torch.Tensor = layer.runner(static_states, static_logits)
        static_states.copy_(states)
        static_logits.copy_(logits)
        graph.replay()
        return output.clone()

    return call


MODES: dict[str, Callable[[Runnable], Call]] = {
    "eager": eager,
    "compiled": compiled,
    "opcheck": opchecked,
    "graph": graphed,
}
