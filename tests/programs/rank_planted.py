"""A rank of the whole model's proof, with a fault planted in it. PLANTED names the functions."""

import os

import rank_engine
import torch


def lost_channels():
    """Kimi-K3's: above 256 tokens, the routed output keeps only `hidden // tp` for each rank."""
    from vllm.distributed import get_tensor_model_parallel_world_size
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    def apply(kernel, output, *args, **kwargs):
        whole(kernel, output, *args, **kwargs)
        ranks = get_tensor_model_parallel_world_size()
        if len(output) > 256:
            output[:, output.shape[1] // ranks * ranks :] = 0

    whole, TritonExperts.apply = TritonExperts.apply, apply


def _as_in_an_fp8_cache(tensor, scales):
    heads, scales = tensor.reshape(len(tensor), len(scales), -1), scales[:, None]
    codes = (heads / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return (codes.to(tensor) * scales).view_as(tensor).to(tensor)


def fp8_cache():
    """No fault: stands in for FlashAttention's cache, which alone takes a scale for each head."""
    from vllm.model_executor.layers.attention import Attention

    def init(layer, *args, cache_config, **kwargs):
        cache_config.kv_cache_dtype_skip_layers = ["0", "1"]
        build(layer, *args, cache_config=cache_config, **kwargs)
        cache_config.cache_dtype = "auto"

    def forward(layer, query, key, value, *args, **kwargs):
        key, value = map(_as_in_an_fp8_cache, (key, value), (layer._k_scale, layer._v_scale))
        return attend(layer, query, key, value, *args, **kwargs)

    build, attend = Attention.__init__, Attention.forward
    Attention.__init__, Attention.forward = init, forward


def unwidened_kv_scales():
    """The checkpoint's scales reach vLLM's loader as they are."""
    from moepad.load_fix.reshard import heads

    heads.follow_heads = lambda *_: None


def llama_4_merely_listed():
    """Its loader permutes q and k by the padded number of heads."""
    from vllm.model_executor.models.llama4 import Llama4ForCausalLM as Model
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    Model.permute_qk_weight_for_rotary = Model.permute_qk_weight_for_rotary.__wrapped__


def prove(rank, scratch, job):
    from moepad.prove.whole.rank import run

    def start(*args):
        for name in planted - {"lost_channels"}:
            globals()[name]()
        llm = rank_engine.start(*args)
        if "lost_channels" in planted:
            lost_channels()
        return llm

    planted = set(os.environ["PLANTED"].split())
    return run(rank, scratch, job, start)
