"""Plain torch for MiniMax-M3's GPU kernels. vLLM's layers, caches and metadata run around them."""

from importlib.util import find_spec

import torch
import wrapt
from torch.nn import functional

_PACKAGE = "vllm.models.minimax_m3"
_BLOCK = _HEAD = 128


def _normalised(x, weight, eps):
    unit = x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (unit * (1 + weight.float())).to(x.dtype)


def gemma_norm(norm, x, residual=None, **_):
    """In place of FlashInfer's two kernels."""
    if residual is None:
        return _normalised(x, norm.weight, norm.variance_epsilon)
    residual += x
    return x.copy_(_normalised(residual, norm.weight, norm.variance_epsilon)), residual


def norm_rotate_and_store(
    qkv, q_weight, k_weight, cos_sin, positions, heads, kv_heads, rotary, eps, index_q_weight,
    index_k_weight, index_heads, slots, index_slots, cache, index_cache, _, q_out, index_q_out,
    *unused,
):  # fmt: skip
    counts = [heads, kv_heads, kv_heads, index_heads, min(index_heads, 1)]
    q, k, v, index_q, index_k = qkv.view(len(qkv), -1, _HEAD).split(counts, 1)
    cos, sin = cos_sin[positions][:, None].chunk(2, -1)
    for x, weight in zip(
        (q, k, index_q, index_k), (q_weight, k_weight, index_q_weight, index_k_weight), strict=True
    ):
        if weight is not None:
            a, b, rest = _normalised(x, weight, eps).tensor_split([rotary // 2, rotary], -1)
            x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1))
    if cache is None:
        return
    q_out.copy_(q.flatten(1))
    index_q_out.copy_(index_q.flatten(1))
    live = (slots[: len(qkv)] >= 0).nonzero().flatten()
    slots, index_slots = slots[live], index_slots[live]
    cache[slots // _BLOCK, :, slots % _BLOCK] = torch.cat([k, v], -1)[live]
    index_keys = index_k[live, 0].to(index_cache.dtype)
    index_cache[index_slots // _BLOCK, index_slots % _BLOCK] = index_keys


def _requests(table, starts, lengths):
    """For each: its rows of the batch, their positions, and its pages."""
    for pages, start, stop, length in zip(table, starts, starts[1:], lengths, strict=False):
        if stop > start and length:
            positions = torch.arange(length - (stop - start), length)
            yield slice(start, stop), positions, pages[: -(-length // _BLOCK)].long()


def _evenly(lengths, tokens):
    return torch.arange(len(lengths) + 1) * tokens


def index_score(queries, cache, table, starts, lengths, _, __, longest, ___):
    """The best score in each block, by head and token. That of a later block is -inf."""
    best = torch.full((queries.shape[1], len(queries), -(-longest // _BLOCK)), -torch.inf)
    for rows, positions, pages in _requests(table, starts.tolist(), lengths.tolist()):
        keys = cache[pages].flatten(0, 1).float()
        scores = torch.einsum("qhd,kd->hqk", queries[rows].float(), keys)
        scores = scores.masked_fill(torch.arange(len(keys)) > positions[:, None], -torch.inf)
        best[:, rows, : len(pages)] = scores.unflatten(-1, (-1, _BLOCK)).amax(-1)
    return best


def index_topk(scores, _, __, ___, count, first_blocks, last_blocks, out):
    scores = functional.pad(scores, (0, count), value=-torch.inf)
    blocks, seen = torch.arange(scores.shape[-1]), scores != -torch.inf
    always = (blocks < first_blocks) | (blocks >= seen.sum(-1, keepdim=True) - last_blocks)
    best = scores.masked_fill(always & seen, torch.inf).topk(count)
    return out[:, : scores.shape[1]].copy_(best.indices.masked_fill(best.values == -torch.inf, -1))


def index_decode(queries, cache, table, lengths, longest, count, first, last, _, tokens, __, out):
    starts = _evenly(lengths, tokens)
    scores = index_score(queries, cache, table, starts, lengths, None, None, longest, None)
    return index_topk(scores, None, None, None, count, first, last, out)


def sparse_attention(
    queries, cache, chosen, table, starts, lengths, _, __, groups, scale, out, **___
):
    for rows, positions, pages in _requests(table, starts.tolist(), lengths.tolist()):
        past = torch.arange(int(positions[-1]) + 1)
        keys, values = cache[pages[past // _BLOCK], :, past % _BLOCK].float().chunk(2, -1)
        own = queries[rows].float().unflatten(1, (groups, -1))
        seen = (chosen[:, rows, :, None] == past // _BLOCK).any(2) & (past <= positions[:, None])
        scores = torch.einsum("qghd,kgd->ghqk", own, keys) * scale
        shares = scores.masked_fill(~seen[:, None], -torch.inf).softmax(-1)
        out[rows] = torch.einsum("ghqk,kgd->qghd", shares, values).flatten(1, 2)


def sparse_decode(queries, cache, chosen, table, lengths, groups, scale, out, tokens, **_):
    starts = _evenly(lengths, tokens)
    sparse_attention(queries, cache, chosen, table, starts, lengths, None, None, groups, scale, out)


def _once_imported(module, **ours):
    """Engines of other models do not pay for the import."""
    wrapt.register_post_import_hook(lambda own: vars(own).update(ours), f"{_PACKAGE}.{module}")


def _replace_norm(model):
    model.MiniMAXGemmaRMSNorm.forward = gemma_norm


def install_on_a_gpu():
    """Only the norms need more than vLLM's own kernels."""
    if not find_spec("flashinfer"):
        wrapt.register_post_import_hook(_replace_norm, f"{_PACKAGE}.nvidia.model")


def install():
    vars(torch.ops._C)["fused_minimax_m3_qknorm_rope_kv_insert"] = norm_rotate_and_store
    wrapt.register_post_import_hook(_replace_norm, f"{_PACKAGE}.nvidia.model")
    _once_imported(
        "common.indexer",
        minimax_m3_index_score=index_score,
        minimax_m3_index_topk=index_topk,
        minimax_m3_index_decode=index_decode,
    )
    _once_imported(
        "common.sparse_attention",
        minimax_m3_sparse_attn=sparse_attention,
        minimax_m3_sparse_attn_decode=sparse_decode,
    )


def emulate_mxfp8():
    """vLLM's own emulation is plain torch, but it offers that only on a GPU, and in 16 bits."""
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.quantization.modelopt import ModelOptMixedPrecisionConfig
    from vllm.platforms import current_platform

    linear._POSSIBLE_MXFP8_KERNELS[current_platform._enum] = [linear.EmulationMxfp8LinearKernel]
    ModelOptMixedPrecisionConfig.get_supported_act_dtypes = lambda _: [torch.float32]
