"""Plain torch for the GPU ops of GLM-5.3: KDA, and the indexer that pools its keys."""

from functools import partial
from importlib import import_module

import torch
from cpu_sparse_mla import join_for_draft, rms_norm, select_tokens, stand_in, unquantised
from small_sparse_mla import mix_streams_in_torch
from torch.nn import functional

_MODEL = "vllm.models.glm5next"


def _spans(starts):
    return (range(a, b) for a, b in zip(starts.tolist(), starts[1:].tolist(), strict=False))


def _kda_tokens(state, span, out, q, k, v, gate, beta, a_log, bias, lowest):
    """Yields after each token. `state` is heads x values x keys, and is updated in place."""
    for t in span:
        query, key = (x[0, t] * (x[0, t].square().sum(-1, True) + 1e-6).rsqrt() for x in (q, k))
        rate = a_log.exp().view(-1, 1) * (gate[0, t] + bias.view_as(key))
        state *= (lowest * rate.sigmoid()).exp()[:, None]
        change = (v[0, t] - (state @ key[..., None])[..., 0]) * beta[0, t, :, None]
        state += change[..., None] * key[:, None]
        out[0, t] = (state @ query[..., None])[..., 0] * key.shape[-1] ** -0.5
        yield


def kda_prefill(
    *, q, k, v, raw_g, beta, A_log, g_bias, initial_state, cu_seqlens, lower_bound, **_
):
    out, given = torch.zeros_like(v), (q, k, v, raw_g, beta, A_log, g_bias, lower_bound)
    for state, span in zip(initial_state, _spans(cu_seqlens), strict=True):
        list(_kda_tokens(state, span, out, *given))
    return out, initial_state


def kda_steps(
    *, q, k, v, g, beta, initial_state, cu_seqlens, ssm_state_indices, out, a_log, g_bias,
    lower_bound, num_accepted_tokens=None, **_,
):  # fmt: skip
    """With a draft, the state after each token is kept, in case the next is rejected."""
    out = torch.zeros_like(v) if out is None else out
    given = (q, k, v, g, beta.sigmoid(), a_log, g_bias, lower_bound)
    for request, span in enumerate(_spans(cu_seqlens)):
        places = ssm_state_indices[request].flatten()
        last = 0 if num_accepted_tokens is None else num_accepted_tokens[request] - 1
        state = initial_state[places[last]].clone()
        for _, place in zip(_kda_tokens(state, span, out, *given), places, strict=False):
            initial_state[place] = state
    return out, initial_state


def convolve_steps(
    x, states, weight, bias, activation, conv_state_indices, num_accepted_tokens=None,
    query_start_loc=None, **_,
):  # fmt: skip
    """A state has the inputs up to the last step's first token, and then that step's others."""
    out, past = torch.zeros_like(x), weight.shape[1] - 1
    starts = torch.arange(len(x) + 1) if query_start_loc is None else query_start_loc
    for request, (place, span) in enumerate(zip(conv_state_indices, _spans(starts), strict=False)):
        first = 0 if num_accepted_tokens is None else num_accepted_tokens[request] - 1
        inputs = torch.cat([states[place, :, first : first + past], x[span].T], 1)
        states[place, :, : inputs.shape[1] - 1] = inputs[:, 1:]
        out[span] = functional.conv1d(inputs, weight[:, None], bias, groups=len(weight)).T
    return functional.silu(out)


def gather_states(states, places, has_state):
    return states[places].masked_fill(~has_state[:, None, None, None], 0)


def scatter_states(states, new, places):
    states[places] = new


def norm_latents(queries, keys, query_weight, key_weight, eps):
    return rms_norm(queries, query_weight, eps), rms_norm(keys, key_weight, eps)


def _pool(places, keys_and_gates):
    """One key for each whole run of tokens, which the gates weigh channel by channel."""
    whole = keys_and_gates[: len(keys_and_gates) // len(places) * len(places)]
    keys, gates = whole.unflatten(0, (-1, len(places))).chunk(2, -1)
    return (keys * (gates + places).softmax(1)).sum(1)


def select_pools(layer, _, queries, keys, weights, *, gate_score, compress_ape, index_kpool, **__):
    """vLLM also rotates the queries and the keys alike, which leaves their products as they are."""
    cache, keys = layer.k_cache, torch.cat([keys, gate_score], -1)
    return select_tokens(
        cache.prefix, cache.kv_cache, queries, keys, weights, layer.topk_tokens,
        layer.topk_indices_buffer, index_kpool, partial(_pool, compress_ape),
    )  # fmt: skip


def install():
    attention, kda = (import_module(f"{_MODEL}.common.{name}") for name in ("attention", "kda"))
    stand_in(kda.__name__, chunk_kda_with_fused_gate=kda_prefill, fused_recurrent_kda=kda_steps)
    stand_in(kda.__name__, gather_initial_states=gather_states)
    stand_in(attention.__name__, fwht128_quant_fp8=unquantised)
    stand_in(f"{_MODEL}.common.mtp", fused_eh_norm=join_for_draft)
    stand_in("vllm.model_executor.layers.mla", fused_q_kv_rmsnorm=norm_latents)
    scatter_states.register_warmup = lambda **_: None
    kda.scatter_states, kda.causal_conv1d_update = scatter_states, convolve_steps
    attention.SparseAttnIndexerKpool.forward_cuda = select_pools
    mix_streams_in_torch()
    build = attention.Indexer.__init__

    def in_float32(indexer, *args, **kwargs):
        build(indexer, *args, **kwargs)
        indexer.index_kpool_compress_gate.data = indexer.index_kpool_compress_gate.data.float()

    attention.Indexer.__init__ = in_float32
