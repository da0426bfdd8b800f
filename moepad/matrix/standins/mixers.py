"""Attention and Mamba over one sequence, in plain torch, on the tensors of vLLM's own layers."""

from typing import Any

import torch
from torch.nn import functional

from moepad.matrix.standins import labels
from moepad.matrix.standins.usage import stand_in


@stand_in(labels.MIXERS)
def attention(layer: Any, *queries_keys_values: torch.Tensor) -> torch.Tensor:
    q, k, v = (x.unflatten(1, (-1, layer.head_size)).transpose(0, 1) for x in queries_keys_values)
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


@stand_in(labels.MIXERS)
def mamba(mixer: Any, states: torch.Tensor) -> Any:
    heads, tokens, conv = len(mixer.A), len(states), mixer.conv1d
    projected = mixer.in_proj(states)[0]
    gate, mixed, steps = projected.split([heads * mixer.head_dim, len(conv.weight), heads], -1)
    past = functional.pad(mixed.float().T, (conv.weight.shape[-1] - 1, 0))
    mixed = functional.conv1d(past, conv.weight.float(), conv.bias.float(), groups=len(past))
    x, *shared = mixer.split_hidden_states_B_C_fn(functional.silu(mixed).T)
    x, groups = x.unflatten(1, (heads, -1)), shared[0].shape[1] // mixer.ssm_state_size
    b, c = (
        each.unflatten(1, (groups, -1)).repeat_interleave(heads // groups, 1) for each in shared
    )
    steps = functional.softplus(steps.float() + mixer.dt_bias)[..., None]
    state, output = torch.zeros(heads, mixer.head_dim, b.shape[-1]), x * mixer.D[:, None]
    for t in range(tokens):
        kept = (steps[t] * mixer.A[:, None]).exp()[..., None]
        state = state * kept + (steps[t] * x[t])[..., None] * b[t, :, None]
        output[t] += (state @ c[t, ..., None])[..., 0]
    return mixer.out_proj(mixer.norm(output.flatten(1).to(states), gate))[0]


class NoAttention(torch.nn.Module):
    """In place of a layer's whole attention, which then adds nothing."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    @stand_in(labels.NO_ATTENTION)
    def forward(self, positions: Any, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        return torch.zeros_like(hidden_states)
