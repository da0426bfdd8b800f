"""Small checkpoints of DeepSeek-V4 and V4.1, with the published ones' names and kinds of layer.

Each has its draft under `mtp.`, as they do. A prompt needs over 128 tokens to leave the sliding
window, and to fill a row of V4's most compressed cache.
"""

import json
import re
import sys
from importlib import import_module
from types import SimpleNamespace

VOCAB, HIDDEN, EXPERTS = 1000, 256, 4
_COMMON = {
    "vocab_size": VOCAB, "hidden_size": HIDDEN, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "num_attention_heads": 32, "o_groups": 4, "num_key_value_heads": 1, "head_dim": 512,
    "qk_rope_head_dim": 64, "q_lora_rank": 128, "o_lora_rank": 128, "sliding_window": 128,
    "index_n_heads": 32, "index_head_dim": 128, "index_topk": 32,
    "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20,
    "n_routed_experts": EXPERTS, "num_experts_per_tok": EXPERTS, "n_shared_experts": 1,
    "moe_intermediate_size": 256, "norm_topk_prob": True, "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "swiglu_limit": 10.0,
    "max_position_embeddings": 2048, "rope_theta": 10000, "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 128,
        "beta_fast": 32, "beta_slow": 1},
    "num_nextn_predict_layers": 1, "tie_word_embeddings": False,
}  # fmt: skip
_DSPARK = {"dspark_block_size": 2, "dspark_noise_token_id": 990, "dspark_markov_rank": 64,
    "dspark_target_layer_ids": [1, 2]}  # fmt: skip
_V4 = _COMMON | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1}
_V41 = _COMMON | _DSPARK | {
    "num_hidden_layers": 4, "compress_ratios": [0, 2, 1, 1, 0], "kv_source_layer_ids": [1, 2],
    "index_source_layer_ids": [1, 2, 3], "candidate_source_layer_id": 2,
    "candidate_topk_blocks": 16, "candidate_block_size": 8, "dspark_target_layer_ids": [2, 3],
    "engram_layer_ids": [1], "engram_num_embeddings": [1024], "engram_vocab_size": 100,
    "engram_max_ngram_size": 4, "engram_n_heads": 2, "engram_head_dim": 64,
    "engram_pad_token_id": 2, "engram_compressed_vocab_size": VOCAB,
}  # fmt: skip
_TOWER = {"num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 4,
    "intermediate_size": 256}  # fmt: skip

# By name: the architecture, its model type, and its language model's settings.
MODELS = {
    "deepseek-v4": ("DeepseekV4ForCausalLM", "deepseek_v4", _V4),
    "deepseek-v4-dspark": ("DeepseekV4ForCausalLM", "deepseek_v4",
        _V4 | _DSPARK | {"n_mtp_layers": 1}),
    "deepseek-v4-vision": ("DeepseekV4ForConditionalGeneration", "deepseek_v4",
        _V4 | {"vision_n_layers": 1, "num_hidden_layers": 2}),
    "deepseek-v4.1": ("DeepseekV41ForCausalLM", "deepseek_v41", _V41),
}  # fmt: skip
DRAFT_METHODS = {"deepseek-v4": "mtp", "deepseek-v4-dspark": "dspark", "deepseek-v4.1": "dspark"}
_FP8 = re.compile(r"(w[qo]_[ab]|(attn|engram)\.wkv|shared_experts\.w\d|\.(e|h|main)_proj)\.weight")


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _mixing(c, name, rows, scales):
    shapes = {"fn": (rows, c["hc_mult"] * c["hidden_size"]), "base": (rows,), "scale": (scales,)}
    return {f"hc_{name}_{part}": shape for part, shape in shapes.items()}


def _block(c, hashed=False):
    hidden, size, heads = c["hidden_size"], c["head_dim"], c["num_attention_heads"]
    queries, outputs = c["q_lora_rank"], c["o_groups"] * c["o_lora_rank"]
    attention = _weights(
        wq_a=(queries, hidden), q_norm=(queries,), wq_b=(heads * size, queries),
        wkv=(size, hidden), kv_norm=(size,),
        wo_a=(outputs, heads * size // c["o_groups"]), wo_b=(hidden, outputs),
    )  # fmt: skip
    shapes = _under("attn", attention | {"attn_sink": (heads,)})
    shapes |= _weights(attn_norm=(hidden,), ffn_norm=(hidden,))
    for name in ("attn", "ffn"):
        shapes |= _mixing(c, name, (2 + c["hc_mult"]) * c["hc_mult"], 3)
    experts, width = c["n_routed_experts"], c["moe_intermediate_size"]
    mlp = _weights(w1=(width, hidden), w3=(width, hidden), w2=(hidden, width))
    for name in ("shared_experts", *(f"experts.{index}" for index in range(experts))):
        shapes |= _under(f"ffn.{name}", mlp)
    table = {"tid2eid": (c["vocab_size"], c["num_experts_per_tok"])}
    gate = {"weight": (experts, hidden)} | (table if hashed else {"bias": (experts,)})
    if "kv_source_layer_ids" in c or "vision_n_layers" in c:
        gate |= dict.fromkeys(("bias", "bias_vl"), (experts,))
    return shapes | _under("ffn.gate", gate)


def _indexer(c):
    heads = c["index_n_heads"]
    queries = (heads * c["index_head_dim"], c["q_lora_rank"])
    return _under("attn.indexer", _weights(wq_b=queries, weights_proj=(heads, c["hidden_size"])))


def _v4_layer(c, index):
    def compressor(size):
        rows = size * (2 if ratio == 4 else 1)
        matrix = (rows, c["hidden_size"])
        return _weights(wkv=matrix, wgate=matrix, norm=(size,)) | {"ape": (ratio, rows)}

    shapes, ratio = _block(c, hashed=index < c["num_hash_layers"]), c["compress_ratios"][index]
    if ratio:
        shapes |= _under("attn.compressor", compressor(c["head_dim"]))
    if ratio == 4:
        shapes |= _indexer(c) | _under("attn.indexer.compressor", compressor(c["index_head_dim"]))
    return shapes


def _v41_layer(c, index):
    shapes, hidden, size = _block(c), c["hidden_size"], c["head_dim"]
    if index in c["kv_source_layer_ids"]:
        gate = {"wgate": (size, hidden)} if c["compress_ratios"][index] == 2 else {}
        shapes |= _under("attn.compressor", _weights(wkv=(size, hidden), norm=(size,), **gate))
        keys = c["index_head_dim"]
        shapes |= _under("attn.indexer", _weights(wk=(keys, size), k_norm=(keys,)))
    if index in c["index_source_layer_ids"]:
        shapes |= _indexer(c)
    if index in c["engram_layer_ids"]:
        rows = c["engram_num_embeddings"][c["engram_layer_ids"].index(index)]
        size, streams = c["engram_head_dim"], c["hc_mult"]
        width = (c["engram_max_ngram_size"] - 1) * c["engram_n_heads"] * size
        engram = _weights(embed=(rows, size), wkv=((streams + 1) * hidden, width))
        engram |= dict.fromkeys(("q_weight", "k_weight"), (streams, hidden))
        shapes |= _under("engram", engram | {"embed.scale": (rows, size // 32)})
    return shapes


def _draft(c, is_v41):
    hidden = c["hidden_size"]
    shapes = _block(c) | _weights(norm=(hidden,))
    shapes |= {} if is_v41 else _mixing(c, "head", c["hc_mult"], 1)
    if "dspark_markov_rank" not in c:
        square = (hidden, hidden)
        return shapes | _weights(e_proj=square, h_proj=square, enorm=(hidden,), hnorm=(hidden,))
    taken, rank = len(c["dspark_target_layer_ids"]) * hidden, c["dspark_markov_rank"]
    shapes |= _weights(main_proj=(hidden, taken), main_norm=(hidden,))
    for name in ("embed", "head") if is_v41 else ("markov_w1", "markov_w2"):
        shapes[f"markov_head.{name}.weight"] = (c["vocab_size"], rank)
    return shapes | {"confidence_head.proj.weight": (1, hidden + rank)}


def _shapes(c, is_v41):
    table = (c["vocab_size"], c["hidden_size"])
    shapes = _weights(embed=table, head=table, norm=table[1:]) | _under("mtp.0", _draft(c, is_v41))
    for index in range(c["num_hidden_layers"]):
        shapes |= _under(f"layers.{index}", (_v41_layer if is_v41 else _v4_layer)(c, index))
    marks = ("image_start", "image_end", "image_newline")
    if is_v41:
        return shapes | dict.fromkeys(marks, table[1:])
    if "vision_n_layers" in c:
        shapes |= dict.fromkeys((*marks, "image_pad"), table[1:])
    return shapes | _mixing(c, "head", c["hc_mult"], 1)


def _seeded(name, shape, experts):
    import torch

    if name.endswith("tid2eid"):
        return torch.rand(shape[0], experts).argsort()[:, : shape[1]].contiguous()
    if name.endswith("engram.embed.scale"):
        return (2.0 ** torch.randint(-1, 2, shape)).to(torch.float8_e8m0fnu)
    noise = torch.randn(shape)
    if name.endswith("engram.embed.weight"):
        return noise.to(torch.float8_e4m3fn)
    if name.endswith("attn_sink"):  # large enough to count beside a whole window of keys
        return 4 + noise
    if len(shape) == 1:
        noise = 0.2 * noise + name.endswith(("norm.weight", "_scale"))
    elif name != "embed.weight":
        noise *= shape[-1] ** -0.5
    in_float32 = "hc_" in name or not name.endswith("weight")
    return noise if in_float32 else noise.bfloat16()


def _in_fp8(tensors, block):
    """The linear layers as they are published, with a power of two for each block. The routed
    experts stay as they are."""
    import torch

    for name in list(filter(_FP8.search, tensors)):
        weight = tensors[name].float()
        scales = 2.0 ** torch.randint(-9, -6, [size // block for size in weight.shape])
        weight /= scales.repeat_interleave(block, 0).repeat_interleave(block, 1)
        tensors[name] = weight.to(torch.float8_e4m3fn)
        tensors[name.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)


def _announcement(layers, block):
    stacks = ("model", "language_model.model")
    plain = [f"{stack}.layers.{n}.ffn.experts" for stack in stacks for n in range(layers + 1)]
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0",
        "weight_block_size": [block, block], "ignored_layers": plain}  # fmt: skip


def _write_tokenizer(folder):
    """Engram hashes the tokens' texts."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = models.WordLevel({f"t{index}": index for index in range(VOCAB)}, "t0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)


def write(name, folder, fp8=False, **changes):
    """The checkpoint goes to `folder/model`. It has no vision tower's weights."""
    import torch
    from safetensors.torch import save_file

    architecture, model_type, text = MODELS[name]
    text, is_v41, folder = text | changes, model_type == "deepseek_v41", folder / "model"
    config = {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16"}
    config |= {"text_config": text, "vision_config": _TOWER} if is_v41 else text
    torch.manual_seed(0)
    shapes = _shapes(text, is_v41).items()
    tensors = {key: _seeded(key, shape, text["n_routed_experts"]) for key, shape in shapes}
    if fp8:
        block = 32 if is_v41 else 128
        _in_fp8(tensors, block)
        config["quantization_config"] = _announcement(text["num_hidden_layers"], block)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if is_v41:
        _write_tokenizer(folder)


def _compress_in_triton():
    """On NVIDIA the compressor takes a kernel of the CuTe DSL. Other GPUs take this one."""
    from vllm.models.deepseek_v4.compressor import compress_norm_rope_store_triton

    def kernel(store_full_kv, store_full_fp8, fp8_scale, **given):
        compress_norm_rope_store_triton(**given)

    name = "vllm.models.deepseek_v4.nvidia.ops.sparse_attn_compress_cutedsl"
    sys.modules[name] = SimpleNamespace(_SPARSE_ATTN_COMPRESSOR_CUTEDSL_KERNEL=kernel)


def on_a_gpu(config):
    """The settings for the model whose config has this text, if it is one of these."""
    if '"o_groups"' not in config:
        return {}
    from vllm.utils.import_utils import has_cutedsl, has_tilelang

    if not has_tilelang():
        import_module("cpu_hyper_connections").install()
    if not has_cutedsl():
        _compress_in_triton()
    settings = {"attention_backend": None, "kernel_config": {"enable_jit_warmup": False}}
    settings["kv_cache_dtype"] = "fp8"
    return settings if "engram" in config else settings | {"block_size": 256}
