"""vLLM's Triton kernel for unquantised experts, in plain torch."""

from importlib import import_module
from typing import Any

import torch
from torch.nn import functional

from moepad.harness.oracle.activations import GPT_OSS, ReferenceActivation
from moepad.matrix.standins import labels
from moepad.matrix.standins.mixture import mix
from moepad.matrix.standins.usage import stand_in
from moepad.shared.layers import FUSED_MOE


def _activate(name: str, both: torch.Tensor) -> torch.Tensor:
    if name == "swigluoai":
        return GPT_OSS(both[:, ::2], both[:, 1::2])
    activation = GPT_OSS if name == GPT_OSS.name else ReferenceActivation(name)
    return activation(*both.chunk(2, -1)) if activation.gated else activation(both, both)


@stand_in(labels.TRITON)
def apply(
    kernel: Any, output: Any, hidden_states: Any, w1: Any, w2: Any, topk_weights: Any,
    topk_ids: Any, activation: Any, expert_map: Any, **more: Any,
) -> None:  # fmt: skip
    def project(x: torch.Tensor, weights: Any, biases: Any, index: int) -> torch.Tensor:
        bias = None if biases is None else biases[index].float()
        return functional.linear(x, weights[index].float(), bias)

    def expert(index: int, x: torch.Tensor) -> torch.Tensor:
        inner = _activate(activation.value, project(x, w1, kernel.w1_bias, index))
        return project(inner, w2, kernel.w2_bias, index)

    if more.get("apply_router_weight_on_input"):  # as Llama-4 asks, and as vLLM has already done
        topk_weights = torch.ones_like(topk_weights)
    ids = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    output.copy_(mix(hidden_states.float(), ids, topk_weights, len(w1), expert, w2.shape[1]))


def install() -> None:
    from vllm.model_executor.layers.linear import ReplicatedLinear

    import_module(f"{FUSED_MOE}.experts.triton_moe").TritonExperts.apply = apply
    # The router's own has kernels for the pretended GPU.
    import_module(f"{FUSED_MOE}.router.gate_linear").GateLinear.forward = ReplicatedLinear.forward
