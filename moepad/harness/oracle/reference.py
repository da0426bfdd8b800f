"""The oracle: a MoE layer in float32, with no padding, no sharding and no vLLM."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from moepad.harness.oracle import weights
from moepad.harness.oracle.activations import GPT_OSS, ReferenceActivation
from moepad.harness.spec import Experts


def route(spec: Experts, logits: torch.Tensor) -> torch.Tensor:
    """Each token's weight for each expert; zero outside its top k."""
    top = logits.float().softmax(-1).topk(spec.top_k)
    chosen = top.values / top.values.sum(-1, keepdim=True) if spec.renormalize else top.values
    return torch.zeros_like(logits, dtype=torch.float32).scatter(-1, top.indices, chosen)


def activate(spec: Experts, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    if spec.quant == "gpt-oss" or spec.clamped:
        return GPT_OSS(gate, up)
    situ = ReferenceActivation("situ", situ=(weights.SITU_BETA, weights.SITU_LINEAR_BETA))
    return (situ if spec.situ else ReferenceActivation())(gate, up)


def _project(
    x: torch.Tensor, projection: weights.Projection, lora: Sequence[torch.Tensor]
) -> torch.Tensor:
    y = x @ projection.dense(x.device).T
    if projection.bias is not None:
        y += projection.bias.to(x)
    if lora:
        y += x @ lora[0].to(x).T @ lora[1].to(x).T
    return y


def through(
    x: torch.Tensor,
    expert: weights.Expert,
    activation: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    loras: Sequence[Sequence[torch.Tensor]] = ((), (), ()),
) -> torch.Tensor:
    """One expert's output. `loras` has the A and B of its gate, up and down projections."""
    gate, up = _project(x, expert.gate, loras[0]), _project(x, expert.up, loras[1])
    return _project(activation(gate, up), expert.down, loras[2])


def moe(spec: Experts, states: torch.Tensor, logits: torch.Tensor, lora: bool) -> torch.Tensor:
    x, routing = states.float(), route(spec, logits)
    adapter = weights.adapter(spec) if lora else {}
    output = x @ weights.shared_expert(spec).to(x).T if spec.shared else torch.zeros_like(x)
    for index in range(spec.count):
        tokens = routing[:, index].nonzero().flatten()
        if not len(tokens):
            continue
        loras = [
            [adapter[name][index] for name in names if lora]
            for names in (("gate_up_a", "gate_b"), ("gate_up_a", "up_b"), ("down_a", "down_b"))
        ]
        own = through(x[tokens], weights.expert(spec, index), partial(activate, spec), loras)
        output[tokens] += routing[tokens, index, None] * own
    return output
