"""The oracle: a MoE layer in float32, with no padding, no sharding and no vLLM."""

import torch

from moepad.matrix.oracle import weights
from moepad.matrix.spec import Experts


def route(spec: Experts, logits: torch.Tensor) -> torch.Tensor:
    """Each token's weight for each expert; zero outside its top k."""
    top = logits.float().softmax(-1).topk(spec.top_k)
    chosen = top.values / top.values.sum(-1, keepdim=True) if spec.renormalize else top.values
    return torch.zeros_like(logits, dtype=torch.float32).scatter(-1, top.indices, chosen)


def activate(spec: Experts, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    if spec.quant == "gpt-oss" or spec.clamped:
        clamped = gate.clamp(max=7)
        return clamped * torch.sigmoid(1.702 * clamped) * (up.clamp(-7, 7) + 1)
    if spec.situ:
        soft_gate = weights.SITU_BETA * torch.tanh(gate / weights.SITU_BETA)
        soft_up = weights.SITU_LINEAR_BETA * torch.tanh(up / weights.SITU_LINEAR_BETA)
        return soft_gate * torch.sigmoid(gate) * soft_up
    return gate * torch.sigmoid(gate) * up


def _project(
    x: torch.Tensor, projection: weights.Projection, lora: list[torch.Tensor]
) -> torch.Tensor:
    y = x @ projection.dense(x.device).T
    if projection.bias is not None:
        y += projection.bias.to(x)
    if lora:
        y += x @ lora[0].to(x).T @ lora[1].to(x).T
    return y


def moe(spec: Experts, states: torch.Tensor, logits: torch.Tensor, lora: bool) -> torch.Tensor:
    x, routing = states.float(), route(spec, logits)
    adapter = weights.adapter(spec) if lora else {}
    output = x @ weights.shared_expert(spec).to(x).T if spec.shared else torch.zeros_like(x)
    for index in range(spec.count):
        tokens = routing[:, index].nonzero().flatten()
        if not len(tokens):
            continue
        gate_lora, up_lora, down_lora = (
            [adapter[name][index] for name in names if lora]
            for names in (("gate_up_a", "gate_b"), ("gate_up_a", "up_b"), ("down_a", "down_b"))
        )
        gate, up, down = weights.expert(spec, index)
        inner = activate(
            spec, _project(x[tokens], gate, gate_lora), _project(x[tokens], up, up_lora)
        )
        output[tokens] += routing[tokens, index, None] * _project(inner, down, down_lora)
    return output
