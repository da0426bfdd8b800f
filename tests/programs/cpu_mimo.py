"""Plain torch for MiMo-V2's two attention kernels, whose values are narrower than their keys, and
for its projections in FP8 blocks."""

import torch
from torch.nn import functional

from moepad.matrix.standins.cpu_worker import attend


def store(keys, values, cache, slots, *_):
    """The cache is blocks x block size x heads x (a key and then its value)."""
    live = (slots[: len(keys)] >= 0).nonzero().flatten()
    blocks, places, size = (
        slots[live] // cache.shape[1],
        slots[live] % cache.shape[1],
        keys.shape[2],
    )
    cache[blocks, places, :, :size], cache[blocks, places, :, size:] = keys[live], values[live]


def attention(*, q, k, v, out, cu_seqlens_q, seqused_k, softmax_scale, window_size, block_table,
              sinks, **_):  # fmt: skip
    attend(query=q, key_cache=k.transpose(1, 2), value_cache=v.transpose(1, 2), output=out,
           query_start_loc=cu_seqlens_q, seq_lens=seqused_k, scale=softmax_scale,
           sliding_window=window_size, block_table=block_table, s_aux=sinks)  # fmt: skip


def project_in_blocks(method, layer, x, bias=None):
    """The activations stay as they are."""
    rows, columns = layer.weight_block_size
    scales = layer.weight_scale_inv.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return functional.linear(x, layer.weight.float() * scales[: len(layer.weight)], bias)


def allow_float32():
    """Before the engine checks its config. vLLM's own FP8 kernels take only 16 bits."""
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    Fp8Config.get_supported_act_dtypes = lambda *_: [torch.float32]


def install():
    from vllm.model_executor.layers.quantization import fp8
    from vllm.v1.attention.backends import triton_attn_diffkv as backend

    backend.triton_reshape_and_cache_flash_diffkv = store
    backend.unified_attention_diffkv = attention
    fp8.init_fp8_linear_kernel = lambda **_: None
    fp8.Fp8LinearMethod.process_weights_after_loading = lambda *_: None
    fp8.Fp8LinearMethod.apply = project_in_blocks
