"""Run inside a rank by test_around_padded_heads.py. It plays every rank of the layout in turn."""

from contextlib import contextmanager

import torch
from small_models import _COMMON, MODELS
from vllm.model_executor.model_loader import reload as layerwise
from vllm.model_executor.model_loader import utils
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from moepad.harness import configure, parts
from moepad.harness.oracle import checkpoint
from moepad.harness.turns import Turns
from moepad.matrix.worker.observe import started

QUERY_HEADS, HEAD_SIZE = 16, 64
_ATTENTION = "model.layers.0.self_attn"
_SCHEME = {"type": "float", "num_bits": 8, "strategy": "attn_head", "symmetric": True}


@contextmanager
def _ranks(job, folder, table, **given):
    """Yields what calls a function with each rank's model."""
    make = configure.model_config

    def model_config(path, **own):
        checkpoint.write_config(path, table)
        return make(path, **own | given)

    configure.model_config = model_config
    with started(job, 0, folder) as (config, device), set_default_torch_dtype(torch.bfloat16):
        turns = Turns(config, device, job.case.tp)
        yield (
            config,
            lambda function: turns.each(lambda _: function(utils.initialize_model(config))),
        )


def _numbered(kv_heads, scales):
    """Each head's key rows and its three scales hold the number of its KV head, from 1."""
    numbers = torch.arange(1.0, kv_heads + 1)
    keys = numbers.repeat_interleave(HEAD_SIZE)[:, None].expand(-1, 256)
    for name in ("k_proj", "v_proj"):
        yield f"{_ATTENTION}.{name}.weight", keys.bfloat16()
    yield f"{_ATTENTION}.q_proj.weight", torch.ones(QUERY_HEADS * HEAD_SIZE, 256).bfloat16()
    yield f"{_ATTENTION}.q_scale", numbers.repeat_interleave(QUERY_HEADS // kv_heads).view(-1, 1, 1)
    for name in ("k_scale", "v_scale"):
        yield f"{_ATTENTION}.{name}", torch.arange(1.0, scales + 1).view(-1, 1, 1)


def kv_scales(rank, folder, job, kv_heads, scales, reload):
    """For each KV head of each rank: its number (0 for padding), and its q, k and v scale."""
    quantization = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
    table = parts.CONFIGS["attention"] | {
        "num_attention_heads": QUERY_HEADS,
        "num_key_value_heads": kv_heads,
        "num_experts": 6,
        "quantization_config": quantization | {"kv_cache_scheme": _SCHEME},
    }
    with _ranks(job, folder, table) as (config, each_model):

        def slots(model):
            layer = model.get_submodule(_ATTENTION)
            layerwise.record_metadata_for_reloading(model)
            if reload:
                layer.attn.quant_method.process_weights_after_loading(layer.attn)
                layerwise.initialize_layerwise_reload(layer)
            model.load_weights(_numbered(kv_heads, scales))
            if reload:
                layerwise.finalize_layerwise_reload(layer, config.model_config)
            else:
                layer.attn.quant_method.process_weights_after_loading(layer.attn)
            keys = layer.qkv_proj.weight[layer.q_size :][: layer.kv_size : HEAD_SIZE, 0]
            columns = (keys, layer.attn._q_scale, layer.attn._k_scale, layer.attn._v_scale)
            return list(zip(*(each.tolist() for each in columns), strict=True))

        return [slot for own in each_model(slots) for slot in own]


def heads_quantised_in_blocks(rank, folder, job):
    """GLM-4.7-Flash's attention, whose five heads a rank end inside a block of 128 rows."""
    from vllm.model_executor.kernels import linear as kernels
    from vllm.model_executor.layers import mla

    mla.MLAAttention = lambda **_: torch.nn.Identity()  # its kernels need a GPU too
    names = ("TritonFp8BlockScaledMMKernel", "TritonFp8BlockLinearKernel")
    kernel = next(getattr(kernels, name) for name in names if hasattr(kernels, name))
    kernel.is_supported = classmethod(lambda *_: (True, None))  # only its GPU is pretended
    kernels.choose_scaled_mm_linear_kernel = lambda *_, **__: kernel
    architecture, model_type, text = MODELS["glm-4.7-flash"]
    table = _COMMON | text | {"architectures": [architecture], "model_type": model_type}
    table |= {"num_attention_heads": 20, "num_key_value_heads": 20}
    table |= {"qk_nope_head_dim": 192, "v_head_dim": 256, "intermediate_size": 512}
    table |= {"moe_intermediate_size": 512}
    type(current_platform).supports_fp8 = lambda *_: True
    with _ranks(job, folder, table, quantization="fp8_per_block") as (_, each_model):
        return each_model(lambda model: model.get_submodule(_ATTENTION).num_local_heads)


def untried_architecture(rank, folder, job, hidden):
    """Only its vocabulary needs padding."""
    table = parts.CONFIGS["vocabulary"] | {"hidden_size": hidden, "num_shared_experts": 0}
    table |= {"architectures": ["Ernie4_5_MoeForCausalLM"], "model_type": "ernie4_5_moe"}
    table |= {"moe_num_experts": 4, "moe_k": 1, "moe_num_shared_experts": 0}
    with _ranks(job, folder, table) as (_, each_model):
        each_model(lambda model: None)
