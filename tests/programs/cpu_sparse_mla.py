"""Plain torch for the GPU ops of MLA with a sparse indexer. vLLM has no such attention on the CPU,
so its model code for CUDA and its FlashMLA backend run around these.

The indexer's queries and keys stay in float32. In FP8, the rounding of a sum over ranks would now
and then choose other tokens.
"""

from collections import defaultdict
from contextlib import nullcontext
from importlib import import_module
from unittest.mock import patch

import torch
from torch.nn import functional
from vllm import _custom_ops
from vllm.forward_context import get_forward_context
from vllm.platforms import current_platform

from moepad.matrix.standins.usage import held_to, replace_everywhere

_BACKENDS = "vllm.v1.attention.backends.mla"
_MODEL = "vllm.models.deepseek_v32"
_BLOCK = 64
_index_keys = defaultdict(dict)
"""By the address of an indexer's cache, which has room only for FP8, and then by slot."""


def rms_norm(x, weight, eps):
    return functional.rms_norm(x, weight.shape, weight, eps)


def _rotated(x, positions, table, interleaved):
    """Rotates the first entries of each head. `table` has the cosines, and then the sines."""
    cos, sin = table[positions].view(len(x), *[1] * (x.ndim - 2), -1).chunk(2, -1)
    half, out = cos.shape[-1], x.clone()
    a, b = slice(0, half), slice(half, 2 * half)
    if interleaved:
        a, b = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    out[..., a], out[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return out


def cache_latents(latents, rotary, cache, slots, *_, **__):
    live = (slots[: len(latents)] >= 0).nonzero().flatten()
    block, place = slots[live] // cache.shape[1], slots[live] % cache.shape[1]
    cache[block, place] = torch.cat([latents, rotary], -1)[live]


def _cache_index_keys(cache, keys, slots):
    _index_keys[cache.data_ptr()].update(zip(slots.tolist(), keys, strict=False))


def norm_and_rotate_keys(
    positions, q_c, q_weight, q_eps, kv_c, kv_weight, kv_eps, k_pe, table, index_k, index_weight,
    index_bias, index_eps, index_table, _, *, slot_mapping, indexer_k_cache, mla_kv_cache,
    index_rope_interleave, kv_c_out, k_pe_out, **__,
):  # fmt: skip
    kv_c_out.copy_(rms_norm(kv_c, kv_weight, kv_eps))
    k_pe_out.copy_(_rotated(k_pe, positions, table, True))
    if mla_kv_cache is not None:
        cache_latents(kv_c_out, k_pe_out, mla_kv_cache, slot_mapping)
    if indexer_k_cache is not None:
        keys = functional.layer_norm(index_k, index_bias.shape, index_weight, index_bias, index_eps)
        keys = _rotated(keys, positions, index_table, index_rope_interleave)
        _cache_index_keys(indexer_k_cache, keys, slot_mapping)
    return rms_norm(q_c, q_weight, q_eps)


def rotate_queries(
    positions, q_pe, table, index_q, index_table, _, __, weights, softmax_scale, head_scale, *,
    has_indexer, index_rope_interleave, quantize_mqa,
):  # fmt: skip
    assert not quantize_mqa, "FlashMLA takes its queries unquantised"
    if has_indexer:
        index_q = _rotated(index_q, positions, index_table, index_rope_interleave)
        weights = weights * softmax_scale * head_scale
    return index_q, weights, _rotated(q_pe, positions, table, True)


def join_for_draft(positions, embeddings, hidden, embedding_weight, hidden_weight, eps):
    embeddings = rms_norm(embeddings * (positions > 0)[:, None], embedding_weight, eps)
    return torch.cat([embeddings, rms_norm(hidden, hidden_weight, eps)], -1)


def embed_and_norm(ids, table, chain_weight, eps):
    return table[ids], rms_norm(table[ids], chain_weight, eps)


def embed_for_draft(positions, ids, table, *given):
    return join_for_draft(positions, table[ids], *given)


def unquantised(x, *_, **__):
    return x, torch.ones(len(x), 1)


def select_tokens(prefix, cache, queries, keys, weights, count, out, run=1, pool=torch.clone):
    """Each query takes the `count` best of the tokens so far. Where `pool` gives one key for each
    `run` of tokens, it takes the best runs, and then the tokens after the last whole one."""
    if not (layers := get_forward_context().attn_metadata):
        return out
    batch = layers[prefix.replace("indexer.k_cache", "attn")]
    if keys is not None:
        _cache_index_keys(cache, keys, batch.slot_mapping)
    out[: len(queries)] = -1
    starts, size = batch.query_start_loc.tolist(), batch.block_size
    for request, length in enumerate(batch.seq_lens.tolist()):
        rows, past = range(starts[request], starts[request + 1]), torch.arange(length)
        if not rows:
            continue
        slots = batch.block_table[request, past // size] * size + past % size
        runs = pool(torch.stack([_index_keys[cache.data_ptr()][n] for n in slots.tolist()]))
        for row, seen in zip(rows, range(length - len(rows) + 1, length + 1), strict=True):
            scores = weights[row] @ (queries[row] @ runs[: seen // run].T).relu()
            best = scores.topk(min(count // run, len(scores))).indices
            tokens = (best[:, None] * run + torch.arange(run)).flatten()
            tokens = torch.cat([tokens, past[seen - seen % run : seen]])
            out[row, : len(tokens)] = tokens
    return out


def _select(_, prefix, cache, queries, __, keys, weights, *given, **___):
    return select_tokens(prefix, cache, queries, keys, weights, count=given[2], out=given[6])


def _select_in_layer(layer, _, queries, keys, weights):
    cache, count, out = layer.k_cache, layer.topk_tokens, layer.topk_indices_buffer
    return select_tokens(cache.prefix, cache.kv_cache, queries, keys, weights, count, out)


def requests_of_tokens(starts, out, mapped, count):
    out[:count] = 0
    out[:mapped] = torch.searchsorted(starts[1:], torch.arange(mapped), right=True)
    return out[:count]


def rows_of_tokens(
    requests, table, tokens, *, BLOCK_SIZE, BLOCK_STRIDE_ROWS, out=None, valid_counts_out=None, **_
):
    blocks = table[requests[:, None], tokens.clamp(min=0) // BLOCK_SIZE]
    rows = torch.where(tokens < 0, -1, blocks * BLOCK_STRIDE_ROWS + tokens % BLOCK_SIZE)
    counts = (rows >= 0).sum(1)
    return (rows, counts) if out is None else (out.copy_(rows), valid_counts_out.copy_(counts))


def join_queries(latent, rotary, out):
    out[:, : latent.shape[1]] = torch.cat([latent, rotary], -1)


def attend_sparsely(queries, cache, rows, scale, d_v=512, topk_length=None, out=None):
    assert queries.shape[1] % 64 == 0 and rows.shape[-1] % 128 == 0, "FlashMLA's tiles on Hopper"
    results = []
    for heads, own in zip(queries, rows, strict=True):
        latents = cache[own[own >= 0], 0]
        scores = heads @ latents.T * scale
        results.append((scores.softmax(-1) @ latents[:, :d_v], scores.logsumexp(-1)))
    out, totals = map(torch.stack, zip(*results, strict=True))
    return out, None, totals


class _InOrder(nullcontext):
    """A stream or an event, where all work is done at once."""

    record = wait_event = wait_stream = lambda *_: None


def stand_in(module, **replacements):
    for name, replacement in replacements.items():
        real = getattr(import_module(module), name)
        replace_everywhere(real, held_to(real, replacement))


def _use_flashmla():
    sparse, groups = (import_module(f"{_BACKENDS}.{n}") for n in ("flashmla_sparse", "index_group"))
    path = f"{sparse.__name__}.FlashMLASparseBackend"
    plain = current_platform.get_attn_backend_cls

    def choose(selected, attn_selector_config, **given):
        """A draft may have plain attention."""
        if attn_selector_config.use_mla:
            return path
        return plain(selected, attn_selector_config, **given)

    patch.object(type(current_platform), "get_attn_backend_cls", side_effect=choose).start()
    groups._create_side_stream = groups._create_event = groups.current_stream = _InOrder
    torch.cuda.is_current_stream_capturing = lambda: False
    sparse.flash_mla_sparse_fwd = attend_sparsely
    vars(_custom_ops).update(concat_mla_q=join_queries, concat_and_cache_mla=cache_latents)
    stand_in(f"{_BACKENDS}.sparse_utils", triton_convert_req_index_to_global_index=rows_of_tokens)
    stand_in("vllm.v1.attention.ops.metadata", compute_token_to_req_indices=requests_of_tokens)
    build = sparse.FlashMLASparseImpl.__init__

    def in_float32(impl, *args, **kwargs):
        build(impl, *args, **kwargs)
        impl.workspace_specs = [(shape, torch.float32) for shape, _ in impl.workspace_specs]
        sparse.current_workspace_manager().get_simultaneous(*impl.workspace_specs)

    sparse.FlashMLASparseImpl.__init__ = in_float32


def _use_code_for_cuda():
    """On the CPU, vLLM would take DeepSeek-V3's code, as it does for any config of that
    architecture that has an indexer."""
    model, mtp = (import_module(f"{_MODEL}.nvidia.{name}") for name in ("model", "mtp"))
    package = import_module(_MODEL)
    package.DeepseekV32ForCausalLM = package.GlmMoeDsaForCausalLM = model.DeepseekV32ForCausalLM
    package.DeepseekV32MTP = mtp.DeepseekV32MTP
    import_module("vllm.model_executor.models.registry")._try_load_model_cls.cache_clear()
    import_module("vllm.model_executor.model_loader.utils")._MODEL_ARCH_BY_HASH.clear()
    stand_in(
        f"{_MODEL}.common.kernels",
        fused_norm_rope=norm_and_rotate_keys,
        fused_q=rotate_queries,
        fused_eh_norm=join_for_draft,
    )
    stand_in(
        "vllm.model_executor.layers.fused_embed_norm",
        fused_embed_norm=embed_and_norm,
        fused_embed_eh_norm=embed_for_draft,
    )
    import_module(f"{_MODEL}.attention").sparse_attn_indexer = _select


def install(config):
    """For the worker of a model that has an indexer."""
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
    from vllm.model_executor.models import deepseek_v2

    config.cache_config.block_size = _BLOCK
    # A draft's config is checked anew, which would put the CPU's own block size back.
    patch.object(type(current_platform), "check_and_update_config").start()
    _use_flashmla()
    SparseAttnIndexer.forward_cpu = _select_in_layer
    deepseek_v2.per_token_group_quant_fp8 = unquantised
    # Only the indexer's GPU op reads what this builds.
    import_module(f"{_BACKENDS}.indexer").DeepseekV32IndexerMetadataBuilder.build = (
        lambda *_, **__: None
    )
    if config.model_config.architecture in ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"):
        _use_code_for_cuda()
    elif config.model_config.architecture.startswith("Glm5Next"):
        import_module("cpu_glm5_next").install()
