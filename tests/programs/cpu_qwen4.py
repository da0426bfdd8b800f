"""Lets Qwen3.8-Flash-Next run in float32 on the CPU.

Its indexer compresses and scores the keys in Triton's interpreter. The other kernels would be too
slow there, and are stood in.
"""

from functools import partial
from importlib import import_module
from itertools import pairwise

import torch
from torch.nn import functional

from moepad.shared.patching import module_exists

_PACKAGE = "vllm.models.qwen4_exp"
_INSIST_ON_BFLOAT16 = "nvidia.model nvidia.mtp nvidia.qsa"


class _Float32Torch:
    """torch, for a module in which `bfloat16` is to mean float32."""

    bfloat16 = torch.float32

    def __getattr__(self, name):
        return getattr(torch, name)


def top_k(logits, lengths, indices, workspace, count, _):
    indices.fill_(-1)
    for row, length in enumerate(lengths.tolist()):
        chosen = logits[row, :length].topk(min(count, length)).indices
        indices[row, : len(chosen)] = chosen


def sparse_attention(q, keys, values, chosen, table, requests, _, out, *, output_gate, **unused):
    """The last of a token's `chosen` says how many of the others count."""
    size, times = keys.shape[1], q.shape[1] // keys.shape[2]
    for row, gate in enumerate(output_gate.view_as(q)):
        past = chosen[row, : chosen[row, -1]].long()
        past = past[past >= 0]
        places = table[requests[row], past // size], past % size
        k, v = (cache[places].repeat_interleave(times, 1) for cache in (keys, values))
        shares = (torch.einsum("hd,khd->hk", q[row], k) * q.shape[2] ** -0.5).softmax(-1)
        out[row] = torch.einsum("hk,khd->hd", shares, v) * gate.sigmoid()


def _streams(x, count):
    return x.unflatten(-1, (count, -1))


def grouped_gemma_rmsnorm(x, weight, eps, count):
    x = _streams(x, count)
    normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (normed * (1 + weight.view(-1, x.shape[-1]))).flatten(-2)


def hc_silu(x, count):
    return functional.silu(x / count)


def hc_gate_mix(x, gate, count):
    return _streams(x * gate.sigmoid(), count).mean(-2)


def hc_combine(residual, output, logits, count):
    shares = 1 if logits is None else 2 * (logits[..., None] / count).sigmoid()
    return (_streams(residual, count) + shares * output[:, None]).flatten(-2)


def hc_combine_norm(residual, output, logits, weight, eps, count):
    combined = hc_combine(residual, output, logits, count)
    return combined, grouped_gemma_rmsnorm(combined, weight, eps, count)


def ple_gate(key, value, hidden, key_norm, query_norm, conv_norm, eps):
    count = hidden.shape[-1] // value.shape[-1]
    key = grouped_gemma_rmsnorm(key, key_norm, eps, count)
    query = grouped_gemma_rmsnorm(hidden, query_norm, eps, count)
    score = _streams(key * query, count).sum(-1, keepdim=True) * value.shape[-1] ** -0.5
    gate = (score.sign() * score.abs().clamp(min=1e-6).sqrt()).sigmoid()
    gated = (gate * value[:, None]).flatten(-2)
    return gated, grouped_gemma_rmsnorm(gated, conv_norm, eps, count)


def ple_conv(inputs, residual, conv_state, conv_weights, state_indices, outer_residual, *, mode,
             dilation, query_start_loc=None, num_accepted_tokens=None, has_initial_states=None,
             token_indices=None, **_):  # fmt: skip
    """With a draft, the state keeps every token's inputs, in case some are rejected."""
    reach = (conv_weights.shape[1] - 1) * dilation
    rows = torch.arange(len(inputs)) if token_indices is None else token_indices.long()
    starts = range(len(rows) + 1) if mode == "decode" else query_start_loc.tolist()
    for request, (first, end) in enumerate(pairwise(starts[: len(state_indices) + 1])):
        own, state = rows[first:end], conv_state[state_indices[request]]
        if first == end:
            continue
        past = state[:, num_accepted_tokens[request] - 1 if mode == "spec" else 0 :][:, :reach]
        if has_initial_states is not None and not has_initial_states[request]:
            past = torch.zeros_like(past)
        window = torch.cat([past, inputs[own].T], 1)
        mixed = functional.conv1d(window, conv_weights[:, None], None, 1, 0, dilation, len(window))
        added = 0 if outer_residual is None else residual[own] + outer_residual[own]
        residual[own] = functional.silu(mixed.T) + added
        kept = window[:, 1:] if mode == "spec" else window[:, -reach:]
        state[:, : kept.shape[1]] = kept


class _KeysOnly:
    """Launches only the first programs of the kernel that prepares a layer: the indexer's keys."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, _):
        return lambda *args, **kwargs: self.kernel[(args[-1],)](*args, **kwargs)


def prepare(keys_only, q, k, positions, table, q_norm, k_norm, eps, q_out, *args, **given):
    """For text, whose three positions are the same."""
    queries, gates = keys_only(q, k, positions, table, q_norm, k_norm, eps, q_out, *args, **given)
    cos, sin = table[positions if positions.ndim == 1 else positions[0]][:, None].chunk(2, -1)

    def rotated(heads, norm):
        heads, half = grouped_gemma_rmsnorm(heads, norm, eps, 1), cos.shape[-1]
        a, b, rest = heads.tensor_split([half, 2 * half], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

    q_out.copy_(rotated(_streams(q, q_out.shape[1]), q_norm))
    cache, slots, own = given["main_kv_cache"], given["main_slot_mapping"], 2 * queries.shape[1]
    heads = given["main_qkv"].unflatten(1, (-1, queries.shape[2]))
    queries.copy_(rotated(heads[:, :own:2], given["main_q_norm_weight"]))
    gates.copy_(heads[:, 1:own:2])
    keys, values = heads[:, own:].chunk(2, 1)
    both, live = torch.cat([rotated(keys, given["main_k_norm_weight"]), values], -1), slots >= 0
    cache[slots[live] // cache.shape[1], slots[live] % cache.shape[1]] = both[live]
    return queries, gates


def _with_fused_prepare(original):
    """As on CUDA. The other way needs FlashInfer."""

    def init(attention, *args, **kwargs):
        original(attention, *args, **kwargs)
        attention.use_fused_qsa_prepare = attention.indexer.use_fused_pre_indexer

    return init


def do_without_other_libraries():
    """All that a GPU needs, where FlashAttention and CuTe are not installed."""
    model, qsa = (import_module(f"{_PACKAGE}.nvidia.{name}") for name in ("model", "qsa"))
    qsa.is_flash_attn_varlen_func_available = lambda: True  # it is asked for, and never called
    model.request_hc_down_silu_warmup = lambda *_: None
    import_module(f"{_PACKAGE}.nvidia.hyperconnection").MAX_FUSED_M = 0  # that kernel is CuTe's


def install(config):
    indexer, cache = "nvidia.indexer_qsa", "common.qsa_cache"
    if not module_exists(f"{_PACKAGE}.{indexer}"):
        indexer, cache = "nvidia.qsa_indexer", "common.qsa_indexer"
    for name in (*_INSIST_ON_BFLOAT16.split(), indexer, cache):
        import_module(f"{_PACKAGE}.{name}").torch = _Float32Torch()
    vars(torch.ops._C).update(cooperative_topk=top_k, persistent_topk=top_k)
    for each in (
        grouped_gemma_rmsnorm,
        hc_silu,
        hc_gate_mix,
        hc_combine,
        hc_combine_norm,
        ple_gate,
    ):
        vars(torch.ops.vllm)[f"qwen4_exp_{each.__name__}"] = each
    import_module(f"{_PACKAGE}.nvidia.ops.qsa").qsa_sparse_paged_attention = sparse_attention
    vars(import_module(f"{_PACKAGE}.nvidia.ple_layer")).update(ple_conv=ple_conv, ple_gate=ple_gate)
    fused = import_module(f"{_PACKAGE}.nvidia.ops.qsa_prepare")
    fused._qsa_prepare_kernel = _KeysOnly(fused._qsa_prepare_kernel)
    import_module(f"{_PACKAGE}.{indexer}").qsa_prepare = partial(prepare, fused.qsa_prepare)
    do_without_other_libraries()
    qsa = import_module(f"{_PACKAGE}.nvidia.qsa")
    qsa.Qwen4ExpQSAAttention.__init__ = _with_fused_prepare(qsa.Qwen4ExpQSAAttention.__init__)
    if config.engram_config:
        config.engram_config.cpu_offload = False  # which needs a GPU to offload from
