"""Plain torch for the compiled ops that more architectures need than the cpu lane's servers do."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec

import cpu_mimo
import cpu_minimax_m3
import cpu_qwen4
import torch
from torch.nn import functional
from vllm import _custom_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.ops import ssd_combined
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from moepad.matrix.standins import triton_experts
from moepad.matrix.standins.cpu_worker import StandInWorker
from moepad.matrix.standins.usage import replace_everywhere


def topk_sigmoid(weights, ids, _, logits, renormalize=False, bias=None, scale=1.0, *unused, **more):
    scores = logits.sigmoid()
    ids.copy_((scores + (0 if bias is None else bias)).topk(ids.shape[1]).indices)
    chosen = scores.gather(1, ids.long())
    weights.copy_(scale * (chosen / chosen.sum(1, keepdim=True) if renormalize else chosen))


def mla_decode(out, queries, cache, scale, table, lengths):
    for request, length in enumerate(lengths.tolist()):
        latent = cache[table[request]].flatten(0, 1)[:length]
        shares = (queries[request] @ latent.T * scale).softmax(-1)
        out[request] = shares @ latent[:, : out.shape[-1]]


def merge_attention(output, prefix_output, prefix_lse, suffix_output, suffix_lse, output_lse=None,
                    *unused, **more):  # fmt: skip
    total = torch.logaddexp(prefix_lse, suffix_lse)
    first, second = ((each - total).exp().T[..., None] for each in (prefix_lse, suffix_lse))
    output.copy_(prefix_output * first + suffix_output * second)
    if output_lse is not None:
        output_lse.copy_(total)


def convolve_one(x, states, weight, bias, activation, places, *_):
    places = places.flatten()
    window = torch.cat([states[places], x[..., None]], -1)
    states[places] = window[..., 1:]
    return functional.silu((window * weight).sum(-1) + (0 if bias is None else bias))


def _spans(starts):
    return (range(a, b) for a, b in zip(starts.tolist(), starts[1:].tolist(), strict=False))


def delta_gates(A_log, a, b, dt_bias):
    return (-A_log.exp() * functional.softplus(a + dt_bias))[None], b.sigmoid()[None]


def delta_rule(query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    times, out = value.shape[2] // key.shape[2], torch.zeros_like(value)
    query, key = (
        (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(times, 2)[0]
        for x in (query, key)
    )
    for place, span in zip(initial_state_indices.tolist(), _spans(cu_seqlens), strict=True):
        state = initial_state[place]
        for t in span:
            state *= g[0, t].exp()[:, None, None]
            change = (value[0, t] - (key[t, :, None] @ state)[:, 0]) * beta[0, t, :, None]
            state += key[t, :, :, None] * change[:, None]
            out[0, t] = (query[t, :, None] @ state)[:, 0] * key.shape[-1] ** -0.5
    return out, None


def delta_step(A_log, dt_bias, q, k, v, a, b, initial_state_source, **given):
    gates = delta_gates(A_log, a, b, dt_bias)
    return delta_rule(q, k, v, *gates, initial_state_source, **given)[0].transpose(0, 1)


def delta_steps(
    A_log, dt_bias, q, k, v, a, b, initial_state_source, spec_state_indices, num_accepted_tokens,
    cu_seqlens, **_,
):  # fmt: skip
    """For a draft's tokens. The state after each is kept, in case the next is rejected."""
    out, states = torch.zeros_like(v), initial_state_source
    for places, accepted, span in zip(
        spec_state_indices, num_accepted_tokens, _spans(cu_seqlens), strict=True
    ):
        last = places[accepted - 1]
        for place, t in zip(places, span, strict=False):
            states[place], last = states[last], place
            token = (*(each[None, t, None] for each in (q, k, v)), a[t, None], b[t, None])
            one = {"cu_seqlens": torch.arange(2), "initial_state_indices": place[None]}
            out[t] = delta_step(A_log, dt_bias, *token, states, **one)[0, 0]
    return out


def _mamba_token(state, x, dt, A, B, C, D):
    """`dt`, `A` and `D` have one number for each head."""
    B, C = (each.repeat_interleave(len(x) // len(each), 0) for each in (B, C))
    state.mul_((dt * A).exp()[:, None, None]).add_((dt[:, None] * x)[..., None] * B[:, None])
    return (state @ C[..., None])[..., 0] + D[:, None] * x


def mamba_scan(out, states, x, dt, A, B, C, D, z, starts, chunk_states=None, chunks=None):
    assert chunk_states is None, "`scan_by_chunks` gives the state after each chunk"
    for state, span in zip(states, _spans(starts), strict=True):
        for t in span:
            out[t] = _mamba_token(state, x[t], dt[t], A, B[t], C[t], D)


def scan_by_chunks(whole, x, dt, A, B, C, chunk_size, out, **given):
    """Prefix caching asks for the state after each chunk, which the `whole` scan does not give."""
    if not given.get("return_intermediate_states"):
        return whole(x, dt, A, B, C, chunk_size, out, **given)
    first, last, states = given.pop("initial_states"), {}, []
    for request, span in zip(
        given["seq_idx"].tolist(), _spans(given["cu_chunk_seqlens"]), strict=True
    ):
        start = last.get(request, None if first is None else first[request, None])
        own, bounds = slice(span.start, span.stop), torch.tensor([0, len(span)])
        given |= {
            "initial_states": start,
            "cu_seqlens": bounds,
            "return_intermediate_states": False,
        }
        last[request] = whole(x[own], dt[own], A, B[own], C[own], chunk_size, out[own], **given)
        states.append(last[request])
    return torch.cat(states)


def mamba_step(
    states, x, dt, A, B, C, D, z, dt_bias, softplus, sources, targets, _, out, accepted=None,
    starts=None,
):  # fmt: skip
    """With a draft, a request has several tokens, and a place for the state after each."""
    dt = functional.softplus(dt + dt_bias)[..., 0]
    sources, targets = (
        each.reshape(len(each), -1) for each in (sources, sources if targets is None else targets)
    )
    for index, span in enumerate(_spans(torch.arange(len(x) + 1) if starts is None else starts)):
        state = states[sources[index, 0 if accepted is None else accepted[index] - 1]].clone()
        for place, t in zip(targets[index], span, strict=False):
            out[t] = _mamba_token(state, x[t], dt[t], A[:, 0, 0], B[t], C[t], D[:, 0])
            states[place] = state


def delta_net_core(mixed_qkv, b, a, output, name):
    """As vLLM's own, which insists on bfloat16."""
    context, name = get_forward_context(), getattr(name, "value", name)
    if not context.attn_metadata:
        return
    layer = context.no_compile_layers[name]
    given = (layer, context.attn_metadata[name], mixed_qkv, b, a, output)
    if layer.num_spec:
        width = layer.conv_kernel_size
        gdn_attention._cpu_gdn_attention_spec_aware(*given, width, width - 1 + layer.num_spec)
    else:
        gdn_attention._cpu_gdn_attention_nonspec(*given)


def text_positions(positions, _, __, rows, starts, ___, computed):
    for row, span in zip(rows.tolist(), _spans(starts), strict=False):
        positions[:, span.start : span.stop] = torch.arange(len(span)) + int(computed[row])


def experts_with_adapters(kernel, output, hidden_states, w1, w2, topk_weights, topk_ids, **more):
    """Each token's adapter, as vLLM has sliced it, is merged into this rank's experts."""
    lora = getattr(kernel, "_lora_context", None)
    slots = lora.punica_wrapper.token_lora_indices[: len(output)] if lora else torch.tensor([-1])
    for slot in slots.unique().tolist():
        own, first, second = torch.empty_like(output), w1, w2
        if slot >= 0 and lora.adapter_enabled[slot]:
            pairs = zip(lora.w13_lora_a_stacked, lora.w13_lora_b_stacked, strict=True)
            first = w1 + torch.cat([b[slot] @ a[slot] for a, b in pairs], 1)
            second = w2 + lora.w2_lora_b_stacked[0][slot] @ lora.w2_lora_a_stacked[0][slot]
        triton_experts.apply(
            kernel, own, hidden_states, first, second, topk_weights, topk_ids, **more
        )
        output.copy_(torch.where((slots == slot)[:, None], own, output))


def rms_norm(out, x, weight, eps):
    """A weight with two axes has a row for each of `x`'s first axis."""
    weight = weight.view(-1, *[1] * (x.ndim - 2), x.shape[-1])
    out.copy_(torch.rms_norm(x, x.shape[-1:], None, eps) * weight)


def rotate_keys(positions, keys, _, head_size, table, is_neox):
    rotated, _ = RotaryEmbedding.forward_static(
        positions, keys, None, head_size, table.shape[1], table, is_neox
    )
    keys.copy_(rotated)


class Worker(StandInWorker):
    def __init__(self, *args, **kwargs):
        from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

        super().__init__(*args, **kwargs)
        if self.model_config.architecture.startswith("MiMoV2"):
            cpu_mimo.install()
        if self.model_config.architecture.startswith("Qwen4Exp"):
            cpu_qwen4.install(self.vllm_config)
        if self.speculative_config and self.speculative_config.method in ("dflash", "dspark"):
            vars(_custom_ops).update(rms_norm=rms_norm, rotary_embedding=rotate_keys)
        if self.vllm_config.lora_config:
            from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
            from vllm.model_executor.layers.fused_moe.oracle import unquantized

            TritonExperts.apply = experts_with_adapters
            unquantized._trtllm_bf16_lora_supported = lambda _: False  # as on Hopper
        torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
        vars(torch.ops._C)["causal_conv1d_update_cpu_vec"] = convolve_one
        cpu_minimax_m3.install()
        gdn_attention.register_cpu_gdn_attention_ops()
        vars(torch.ops.vllm)["cpu_gdn_attention_core"] = delta_net_core
        scan = ssd_combined._mamba_chunk_scan_combined_fwd
        ssd_combined._mamba_chunk_scan_combined_fwd = partial(scan_by_chunks, scan)
        replace_everywhere(merge_attn_states, merge_attention)
        vars(torch.ops._C)["prepare_mrope_positions_cpu"] = text_positions
        for name in ("silu_and_mul", "gelu_tanh_and_mul", "gelu_quick"):  # only looked up
            vars(torch.ops._C).setdefault(name, None)
        ours = {
            "topk_sigmoid": topk_sigmoid,
            "mla_decode_kvcache_cpu": mla_decode,
            "fused_gdn_gating_cpu": delta_gates,
            "chunk_gated_delta_rule_cpu": delta_rule,
            "fused_sigmoid_gating_delta_rule_update_cpu": delta_step,
            "fused_sigmoid_gating_delta_rule_update_spec_cpu": delta_steps,
            "mamba_chunk_scan_fwd_cpu": mamba_scan,
            "selective_state_update_cpu": mamba_step,
        }
        vars(_custom_ops).update(ours)
        moved = vars(import_module("vllm._cpu_ops")) if find_spec("vllm._cpu_ops") else {}
        for name in ours.keys() & moved.keys():
            replace_everywhere(moved[name], ours[name])
        if self.model_config.hf_config.model_type in ("deepseek_v4", "deepseek_v41"):
            import_module("cpu_deepseek_v4").install(self.vllm_config)
        if {"kv_lora_rank", "index_topk"} <= vars(self.model_config.hf_text_config).keys():
            import_module("cpu_sparse_mla").install(self.vllm_config)

    def load_model(self, *args, **kwargs):
        """On a GPU, the profiling run makes the buffers of a pipeline's later stages."""
        super().load_model(*args, **kwargs)
        if self.parallel_config.pipeline_parallel_size > 1:
            runner = self.model_runner
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                runner.max_num_tokens, runner.dtype, runner.device
            )
