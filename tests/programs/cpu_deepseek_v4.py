"""Runs vLLM's NVIDIA classes for DeepSeek-V4 and V4.1 on the CPU, in float32.

vLLM's own CPU classes have no drafts and no V4.1, and their kernels are not in the wheel. So these
are the classes that a GPU runs, with plain torch for the kernels that touch a cache or a head.
Those that lay out a batch need Triton's interpreter.

A cache's row has no room for float32, and rounding to FP8 would magnify the last bits in which two
TP sizes differ. So a row holds the number of its vector in a list.
"""

import sys
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest.mock import Mock

import cpu_hyper_connections
import cpu_sparse_indices
import torch
from cpu_hyper_connections import collapse, rms_norm
from cpu_sparse_indices import slots_of
from torch.nn import functional
from vllm import _custom_ops
from vllm.platforms import current_platform

from moepad.matrix.standins.usage import replace_everywhere

_V4 = "vllm.models.deepseek_v4"
_CLASSES = {
    "DeepseekV4ForCausalLM": "nvidia.model:DeepseekV4ForCausalLM",
    "DeepseekV4ForConditionalGeneration": "common.vl_model:DeepseekV4ForConditionalGeneration",
    "DeepSeekV4MTPModel": "nvidia.mtp:DeepSeekV4MTP",
    "DSparkDraftModel": "nvidia.dspark:DSparkDeepseekV4ForCausalLM",
}
_KERNEL_HEADS = (8, 16, 32, 64, 128)
_vectors = [None]
"""The first is for a row that was never written, which nothing may read."""


def _store(cache, slots, vectors):
    live = (slots >= 0).nonzero().flatten()
    numbers = torch.arange(len(live), dtype=torch.int32) + len(_vectors)
    _vectors.extend(vectors[live])
    size = cache.shape[1]
    cache[slots[live] // size, slots[live] % size, :4] = numbers[:, None].view(torch.uint8)


def _numbers(cache, slots):
    size = cache.shape[1]
    return cache[slots // size, slots % size].flatten(1)[:, :4].contiguous()


def _look_up(numbers, width):
    found = [_vectors[each] for each in numbers.view(torch.int32).flatten().tolist()]
    return torch.stack(found) if found else torch.zeros(0, width)


def _load(cache, slots, width=512):
    return _look_up(_numbers(cache, slots), width)


def _rotate(x, positions, angles, sign=1):
    """The last columns of each head, in neighbouring pairs."""
    cos, sin = angles[positions].view(len(x), *[1] * (x.ndim - 2), angles.shape[1]).chunk(2, -1)
    plain, pairs = x.split([x.shape[-1] - angles.shape[1], angles.shape[1]], -1)
    turned = torch.complex(pairs[..., ::2], pairs[..., 1::2]) * torch.complex(cos, sign * sin)
    return torch.cat([plain, torch.view_as_real(turned).flatten(-2)], -1)


def store_keys(keys, cache, slots, positions, angles, *_):
    _store(cache, slots, _rotate(keys, positions, angles))


def prepare_queries(q, keys, cache, slots, positions, angles, heads, eps, size, norm=True, *_):
    assert heads in _KERNEL_HEADS
    store_keys(keys, cache.view(len(cache), size, -1), slots, positions, angles)
    q = _rotate(rms_norm(q, 1, eps) if norm else q, positions, angles)
    return functional.pad(q, (0, 0, 0, heads - q.shape[1]))


def norm_both(q, keys, q_weight, key_weight, eps):
    return rms_norm(q, q_weight, eps), rms_norm(keys, key_weight, eps)


def save_states(kv, score, ape, positions, state_cache, slot_mapping, block_size, **_):
    live = (slot_mapping >= 0).nonzero().flatten()
    slots, score = slot_mapping[live], score[live] + ape[positions[live] % len(ape)]
    state_cache[slots // block_size, slots % block_size] = torch.cat([kv[live], score], -1)


def store_compressed(vectors, positions, angles, cache, slots, ratio, **_):
    """A group's vector is in the row of its last token, and has the position of its first."""
    positions = positions[: len(slots)]
    slots = slots.where((positions + 1) % ratio == 0, -1)
    store_keys(vectors[: len(slots)], cache, slots, positions // ratio * ratio, angles)


def compress(
    state_cache, token_to_req_indices, positions, slot_mapping, block_table, block_size,
    cos_sin_cache, kv_cache, k_cache_metadata, head_dim, compress_ratio, overlap, rms_norm_weight,
    rms_norm_eps, **_,
):  # fmt: skip
    """With `overlap`, a state has one half for its own group, and one for the next."""
    pooled = torch.zeros(len(positions), head_dim)
    for token, position in enumerate(positions[: len(slot_mapping)].tolist()):
        if (position + 1) % compress_ratio or slot_mapping[token] < 0:
            continue
        past = torch.arange(max(position + 1 - (1 + overlap) * compress_ratio, 0), position + 1)
        blocks = block_table[token_to_req_indices[token], past // block_size]
        states = state_cache[blocks, past % block_size].view(len(past), 2, -1, head_dim)
        halves = (past > position - compress_ratio).long() * overlap
        values, scores = states[torch.arange(len(past)), :, halves].unbind(1)
        pooled[token] = (values * scores.softmax(0)).sum(0)
    pooled, slots = rms_norm(pooled, rms_norm_weight, rms_norm_eps), k_cache_metadata.slot_mapping
    store_compressed(pooled, positions, cos_sin_cache, kv_cache, slots, compress_ratio)


def pool_pairs(states, positions, rings, slots, _, __, weight, eps, ratio, out, **for_pcp):
    """V4.1's compressor. Each request keeps its last states in a ring."""
    pooled = states[:, : out.shape[1]].clone()
    for token, slot in enumerate(slots.tolist() if ratio == 2 else ()):
        if slot >= 0:
            ring, place = rings[slot // rings.shape[1]], slot % rings.shape[1]
            ring[place] = states[token]
            if positions[token] % 2:
                values, scores = ring[[place - 1, place]].chunk(2, -1)
                pooled[token] = (values * scores.softmax(0)).sum(0)
    out.copy_(rms_norm(pooled, weight, eps))


def store_index_keys(keys, positions, angles, weight, eps, cache, slots, ratio, _):
    store_compressed(rms_norm(keys, weight, eps), positions, angles, cache, slots, ratio)


def index_queries(positions, q, angles, weights, scale, head_scale, **_):
    return _rotate(q, positions, angles), weights * scale * head_scale


def gather_index_keys(cache, _, scales, table, starts):
    """The vectors' numbers travel in place of their scales."""
    for blocks, start, stop in zip(table, starts.tolist(), starts[1:].tolist(), strict=False):
        slots = slots_of(blocks, torch.arange(stop - start), cache.shape[1])
        scales[start:stop] = _numbers(cache, slots)


def index_scores(q, keys, weights, *_, **__):
    return (weights[..., None] * (q[0] @ _look_up(keys[1], q[0].shape[-1]).T).relu()).sum(1)


def paged_index_scores(q, cache, weights, lengths, table, _, max_model_len, **__):
    steps, queries = q[0].shape[1], q[0].flatten(0, 1)
    scores = torch.zeros(len(queries), max_model_len)
    for row, length in enumerate(lengths.flatten().tolist()):
        slots = slots_of(table[row // steps], torch.arange(length), cache.shape[1])
        keys = _load(cache, slots, queries.shape[-1])
        scores[row, :length] = weights[row] @ (queries[row] @ keys.T).relu()
    return scores


def choose(scores, starts, stops, out, *_):
    out.fill_(-1)
    starts = torch.zeros_like(stops) if starts is None else starts
    for row, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
        best = scores[row, start:stop].topk(min(stop - start, out.shape[1])).indices
        out[row, : len(best)] = best


class IndexerTopK:
    """Stands in for the compiled top-k kernels, and vLLM's choice between them."""

    forward_prefill = staticmethod(choose)

    def __call__(self, scores, lengths, _, out, *__, **___):
        choose(scores, None, lengths.flatten(), out)

    def takes_bf16_logits(self, *_):
        return False

    prefill_takes_bf16_logits = takes_bf16_logits


def gather_keys(out, cache, seq_lens, gather_lens, block_table, block_size, offset, **_):
    for request, stop in enumerate(seq_lens.tolist()):
        count = stop if gather_lens is None else int(gather_lens[request])
        slots = slots_of(block_table[request], torch.arange(stop - count, stop), block_size)
        out[request, offset : offset + count] = _load(cache, slots)


def _live(indices, lengths):
    indices = indices.flatten(1)
    return indices.where(torch.arange(indices.shape[1]) < lengths[:, None], -1).long()


def _attend(q, keys, scale, sinks):
    assert q.shape[0] == len(sinks) and len(sinks) in (64, 128)
    return torch.cat([q @ keys.T * scale, sinks[:, None]], -1).softmax(-1)[:, :-1] @ keys


def attend_in_prefill(q, kv, indices, sm_scale, attn_sink, topk_length, out):
    for token, own in enumerate(_live(indices, topk_length)):
        out[token] = _attend(q[token], kv[own[own >= 0], 0], sm_scale, attn_sink)


def attend_in_decode(
    q, k_cache, indices, topk_length, softmax_scale, attn_sink, extra_k_cache,
    extra_indices_in_kvcache, extra_topk_length, out, **_,
):  # fmt: skip
    sources = [(k_cache, _live(indices, topk_length))]
    if extra_k_cache is not None:
        sources.append((extra_k_cache, _live(extra_indices_in_kvcache, extra_topk_length)))
    for token in range(len(q)):
        keys = torch.cat(
            [_load(cache, slots[token][slots[token] >= 0]) for cache, slots in sources]
        )
        out[token, 0] = _attend(q[token, 0], keys, softmax_scale, attn_sink)
    return out, None


def rotate_back(o, positions, angles, n_groups, heads_per_group, quantize, **_):
    assert o.shape[1] == n_groups * heads_per_group and not quantize
    return _rotate(o, positions, angles, -1).view(len(o), n_groups, -1), None


def route(weights, ids, _, logits, renormalize, factor, bias, tokens, table, **__):
    scores = functional.softplus(logits).sqrt()
    ids.copy_((scores + bias).topk(ids.shape[1]).indices if table is None else table[tokens])
    chosen = scores.gather(1, ids.long())
    weights.copy_(factor * (chosen / chosen.sum(1, keepdim=True) if renormalize else chosen))


def norm_draft_inputs(embeddings, positions, streams, embedding_weight, stream_weight, eps, _):
    embeddings = embeddings * (positions != 0)[:, None]
    return norm_both(embeddings, streams, embedding_weight, stream_weight, eps)


def add_engram(streams, keys_and_value, query_weight, key_weight, mask, out, *more, **_):
    """Every stream takes as much of the one value as it agrees with a key of its own."""
    eps, least = more[-2:]
    keys, value = keys_and_value.view(len(streams), -1, streams.shape[2]).split(streams.shape[1], 1)
    products = rms_norm(streams, query_weight, eps) * rms_norm(keys, key_weight, eps)
    scores = products.sum(-1, keepdim=True) * streams.shape[2] ** -0.5
    gates = scores.abs().clamp(min=least).sqrt().copysign(scores).sigmoid()
    out.copy_(streams + gates * value * mask[:, None, None])


class DequantisedLinear:
    """In place of the FP8 kernels. The weights are created and loaded as they are for those."""

    def input_quant_key(self):
        return None

    def process_weights_after_loading(self, layer):
        scales = layer.weight_scale if hasattr(layer, "weight_scale") else layer.weight_scale_inv
        scales = scales.view(torch.float8_e8m0fnu).float()
        for dim, size in enumerate(layer.weight_block_size):
            scales = scales.repeat_interleave(size, dim)
        layer.weight = torch.nn.Parameter(layer.weight.float() * scales, requires_grad=False)

    def apply_weights(self, layer, x, bias=None):
        return functional.linear(x, layer.weight, bias)


def _dequantise_fp8():
    from vllm.model_executor.layers.quantization import fp8, modelopt

    def kernel(*_, **__):
        return DequantisedLinear()

    fp8.init_fp8_linear_kernel = modelopt.init_mxfp8_linear_kernel = kernel


class _Launched:
    """A function that is called as a Triton kernel is, and gets the grid first."""

    def __init__(self, function):
        self.function = function

    def __getitem__(self, grid):
        return partial(self.function, grid)


def _without_bools(kernel, grid, *args, SORTED, **kwargs):
    """The interpreter takes no bool as an argument."""
    kernel[grid](*args, SORTED=int(SORTED), **kwargs)


class _Torch:
    """torch as these models' modules see it: no streams, and float32 where they ask for BF16."""

    bfloat16 = torch.float32
    accelerator = SimpleNamespace(current_device_index=lambda: 0)
    cuda = SimpleNamespace(
        Stream=lambda: None,
        Event=Mock,
        is_current_stream_capturing=lambda: False,
        get_device_properties=lambda _: SimpleNamespace(multi_processor_count=1),
    )

    def mm(self, a, b, out_dtype):
        return (a @ b).to(out_dtype)

    def __getattr__(self, name):
        return getattr(torch, name)


def _one_after_another(first, others, *_, **__):
    return first(), [each and each() for each in others]


_OURS = {
    "torch": _Torch(),
    "execute_in_parallel": _one_after_another,
    "fused_q_kv_rmsnorm": norm_both,
    "_SAVE_PARTIAL_STATES_KERNEL": save_states,
    "compress_norm_rope_store_triton": compress,
    "fused_save_compress_norm": pool_pairs,
    "rope_quant_insert": store_compressed,
    "indexer_k_norm_rope_store": store_index_keys,
    "fused_indexer_q_rope_quant": index_queries,
    "dequantize_and_gather_k_cache": gather_keys,
    "combine_topk_swa_indices": cpu_sparse_indices.chosen_and_window,
    "flash_mla_sparse_fwd": attend_in_prefill,
    "flash_mla_with_kvcache": attend_in_decode,
    "fused_inv_rope_fp8_quant": rotate_back,
    "_fused_engram_post_wkv_kernel": _Launched(lambda _, *args, **more: add_engram(*args, **more)),
    "_FUSED_MTP_INPUT_RMSNORM_KERNEL": norm_draft_inputs,
    "_MTP_SHARED_HEAD_RMSNORM_KERNEL": rms_norm,
}
"""By the names that the models' modules have for them."""


def before_an_engine():
    """For what vLLM decides before there is a worker: a model's class, and how its FP8 is read.
    On a GPU, V4.1's reader serves both models."""
    from vllm import ModelRegistry

    for architecture, place in _CLASSES.items():
        ModelRegistry.register_model(architecture, resolve_name(f"{_V4}.{place}"))
    reader = import_module("vllm.models.deepseek_v41").DeepseekV4FP8Config
    reader.get_supported_act_dtypes = classmethod(lambda _: [torch.float32])
    import_module(_V4).DeepseekV4FP8Config = reader


def _use_a_gpus_block_size(config):
    """The CPU platform gives V4.1 the 16 of its own MLA kernel, in every copy of the config."""
    update = current_platform.check_and_update_config

    def update_but_for_blocks(copy):
        update(copy)
        copy.cache_config.block_size = 128

    if config.model_config.hf_config.model_type == "deepseek_v41":
        current_platform.check_and_update_config = update_but_for_blocks
        config.cache_config.block_size = 128


def install(config):
    from vllm.model_executor.layers import sparse_attn_indexer as indexer
    from vllm.v1.attention.backends.mla import sparse_swa
    from vllm.v1.worker.utils import KVBlockZeroer
    from vllm.v1.worker.workspace import init_workspace_manager

    engram = import_module("vllm.models.deepseek_v41.common.engram")
    engram._engram_lookup_kernel = _Launched(partial(_without_bools, engram._engram_lookup_kernel))
    _use_a_gpus_block_size(config)
    config.kernel_config.enable_jit_warmup = False
    init_workspace_manager(torch.device("cpu"), num_lanes=2)  # DSpark has a lane of its own
    cpu_hyper_connections.install()
    replace_everywhere(
        import_module("vllm.model_executor.kernels.mhc.triton").hc_collapse_triton, collapse
    )
    _dequantise_fp8()
    for name, module in list(sys.modules.items()):
        if name.startswith(_V4):  # V4.1's too
            vars(module).update({key: _OURS[key] for key in _OURS.keys() & vars(module).keys()})
    vars(torch.ops._C).update(
        fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert=prepare_queries,
        fused_deepseek_v4_kv_rope_insert=store_keys,
    )
    vars(_custom_ops).update(
        topk_hash_softplus_sqrt=route,
        cp_gather_indexer_k_quant_cache=gather_index_keys,
        top_k_per_row_prefill=choose,
    )
    vars(indexer).update(
        fp8_fp4_mqa_logits=index_scores,
        fp8_fp4_paged_mqa_logits=paged_index_scores,
        get_indexer_topk=lambda _: IndexerTopK(),
        _select_candidate_blocks=cpu_sparse_indices.choose_blocks,
        _apply_candidate_mask=cpu_sparse_indices.keep_blocks,
    )
    indexer.SparseAttnIndexer.forward_cpu = indexer.SparseAttnIndexer.forward_cuda
    sparse_swa.get_mla_metadata = lambda: (object(), None)
    sparse_swa._COMPUTE_SWA_INDICES_AND_LENS_KERNEL = cpu_sparse_indices.window_slots
    KVBlockZeroer.zero_block_ids = cpu_sparse_indices.zero_blocks
