"""A small MiniMax-M3, with the published checkpoint's heads, names and spelling of the config.

Its sparse layers attend to two blocks of 128 tokens: the token's own, and one that the indexer
chooses. So the index heads first matter at token 256. Transformers' config has another spelling,
which vLLM does not read, so Transformers does not write this checkpoint. It does load it.
"""

import json

HIDDEN, VOCAB, EXPERTS, HEAD = 256, 1000, 8, 128
MARKS = {"image": 990, "video": 991, "start of image": 992, "end of image": 993}
_WHOLE, _TEXT_ONLY = "MiniMaxM3SparseForConditionalGeneration", "MiniMaxM3SparseForCausalLM"
_TOWER = {
    "model_type": "clip_vision_model", "num_hidden_layers": 1, "hidden_size": 320,
    "num_attention_heads": 4, "intermediate_size": 256, "patch_size": 14, "num_channels": 3,
    "layer_norm_eps": 1e-5, "hidden_act": "gelu", "rope_theta": 10000.0,
    "img_token_compression_config": {"spatial_merge_size": 2, "temporal_patch_size": 2},
}  # fmt: skip
_MXFP8_GROUP = 32


def _text_config(num_hidden_layers=2, num_attention_heads=64, num_key_value_heads=4):
    """The first layer has full attention and a dense MLP."""
    later = [0] + [1] * (num_hidden_layers - 1)
    sparse = {
        "use_sparse_attention": True, "sparse_attention_freq": later,
        "sparse_disable_index_value": later, "sparse_num_index_heads": num_key_value_heads,
        "sparse_index_dim": HEAD, "sparse_block_size": 128, "sparse_topk_blocks": 2,
        "sparse_init_block": 0, "sparse_local_block": 1, "sparse_score_type": "max",
    }  # fmt: skip
    return {
        "architectures": [_TEXT_ONLY], "vocab_size": VOCAB,
        "hidden_size": HIDDEN, "num_hidden_layers": num_hidden_layers,
        "num_attention_heads": num_attention_heads, "num_key_value_heads": num_key_value_heads,
        "head_dim": HEAD, "rotary_dim": 64, "partial_rotary_factor": 0.5, "rope_theta": 5000000,
        "max_position_embeddings": 1024, "rms_norm_eps": 1e-6, "hidden_act": "swigluoai",
        "swiglu_alpha": 1.702, "swiglu_limit": 7.0, "dense_intermediate_size": 640,
        "intermediate_size": 256, "shared_intermediate_size": 256, "n_shared_experts": 1,
        "num_local_experts": EXPERTS, "num_experts_per_tok": EXPERTS, "scoring_func": "sigmoid",
        "use_routing_bias": True, "routed_scaling_factor": 2.0, "moe_layer_freq": later,
        "num_mtp_modules": 1, "tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2,
        "sparse_attention_config": sparse,
    }  # fmt: skip


def _under(prefix, tensors):
    return {f"{prefix}.{name}": each for name, each in tensors.items()}


def _weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _biased(**shapes):
    return _weights(**shapes) | {f"{name}.bias": shape[:1] for name, shape in shapes.items()}


def _mlp(size, gate="gate_proj", up="up_proj", down="down_proj"):
    return _weights(**{gate: (size, HIDDEN), up: (size, HIDDEN), down: (HIDDEN, size)})


def _layer_shapes(text, sparse):
    queries, keys = (text[key] * HEAD for key in ("num_attention_heads", "num_key_value_heads"))
    attention = _weights(
        q_proj=(queries, HIDDEN), k_proj=(keys, HIDDEN), v_proj=(keys, HIDDEN),
        o_proj=(HIDDEN, queries), q_norm=(HEAD,), k_norm=(HEAD,),
    )  # fmt: skip
    shapes = _weights(input_layernorm=(HIDDEN,), post_attention_layernorm=(HIDDEN,))
    shapes |= _under("self_attn", attention)
    if not sparse:
        return shapes | _under("mlp", _mlp(text["dense_intermediate_size"]))
    indexer = _weights(
        index_q_proj=(keys, HIDDEN), index_k_proj=(HEAD, HIDDEN),
        index_q_norm=(HEAD,), index_k_norm=(HEAD,),
    )  # fmt: skip
    moe = {"gate.weight": (EXPERTS, HIDDEN), "e_score_correction_bias": (EXPERTS,)}
    moe |= _under("shared_experts", _mlp(text["shared_intermediate_size"]))
    for expert in range(EXPERTS):
        moe |= _under(f"experts.{expert}", _mlp(text["intermediate_size"], "w1", "w3", "w2"))
    return shapes | _under("self_attn", indexer) | _under("block_sparse_moe", moe)


def _text_shapes(text):
    shapes = _weights(embed_tokens=(VOCAB, HIDDEN), norm=(HIDDEN,))
    for index, sparse in enumerate(text["moe_layer_freq"]):
        shapes |= _under(f"layers.{index}", _layer_shapes(text, sparse))
    return _under("model", shapes) | _weights(lm_head=(VOCAB, HIDDEN))


def _tower_shapes():
    width, inner, patch = (_TOWER[k] for k in ("hidden_size", "intermediate_size", "patch_size"))
    attention = dict.fromkeys(("q_proj", "k_proj", "v_proj", "out_proj"), (width, width))
    layer = _biased(layer_norm1=(width,), layer_norm2=(width,))
    layer |= _under("self_attn", _biased(**attention))
    layer |= _under("mlp", _biased(fc1=(inner, width), fc2=(width, inner)))
    tower = {"embeddings.patch_embedding.weight": (width, 3, 2, patch, patch)}
    tower |= _biased(pre_layrnorm=(width,)) | _under("encoder.layers.0", layer)
    shapes = _under("vision_tower.vision_model", tower)
    for name, given in (("multi_modal_projector", width), ("patch_merge_mlp", 4 * HIDDEN)):
        shapes |= _under(name, _biased(linear_1=(HIDDEN, given), linear_2=(HIDDEN, HIDDEN)))
    return shapes


def _seeded(shapes):
    """The language model's norms add one to their weights. The tower's do not."""
    import torch

    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) == 1:
            noise = 0.2 * noise + (name.startswith("vision") and name.endswith("weight"))
        elif "embed_tokens" not in name:
            noise *= noise[0].numel() ** -0.5
        tensors[name] = noise.bfloat16().float()
    return tensors


def _with_mxfp8_attention(tensors):
    """As in the published NVFP4 checkpoint: the tensors as stored, the weights that they mean, and
    the `quantization_config`. Neighbouring rows and groups have different scales."""
    import torch

    generator = torch.Generator().manual_seed(1)
    stored, meant, layers = dict(tensors), dict(tensors), {}
    for name, weight in tensors.items():
        if "vision" in name or "self_attn" not in name or weight.ndim == 1:
            continue
        groups = (len(weight), weight.shape[1] // _MXFP8_GROUP)
        exponents = torch.randint(-9, -4, groups, generator=generator)
        scales = (2.0**exponents).repeat_interleave(_MXFP8_GROUP, 1)
        stored[name] = (weight / scales).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = (exponents + 127).to(torch.uint8)
        meant[name] = stored[name].float() * scales
        layers[name.removesuffix(".weight")] = {"quant_algo": "MXFP8"}
    announced = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    return stored, meant, announced | {"quantized_layers": layers}


def _save(folder, config, tensors):
    from safetensors.torch import save_file

    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def write(architecture, folder, quant="", **changes):
    """As `small_models.write`. `quant` may be `mxfp8`."""
    text = _text_config(**changes)
    config = {
        "architectures": [_WHOLE], "model_type": "minimax_m3_vl", "text_config": text,
        "vision_config": _TOWER, "projector_hidden_size": HIDDEN, "dtype": "bfloat16",
        "image_token_index": MARKS["image"], "video_token_index": MARKS["video"],
    }  # fmt: skip
    tensors = meant = _seeded(_under("language_model", _text_shapes(text)) | _tower_shapes())
    own = {"architectures": [architecture]}
    if quant:
        assert quant == "mxfp8", quant
        tensors, meant, own["quantization_config"] = _with_mxfp8_attention(tensors)
    _save(folder / "plain", config, meant)
    if architecture == _TEXT_ONLY:  # vLLM has no config class for the language model alone
        prefix = "language_model."
        tensors = {key.removeprefix(prefix): t for key, t in tensors.items() if prefix in key}
    _save(folder / "model", config | own, tensors)


def mtp(text, tensors):
    """The tensors of the MTP layer, for `small_drafts.add_mtp`."""
    import torch

    own = _weights(enorm=(HIDDEN,), hnorm=(HIDDEN,), final_layernorm=(HIDDEN,))
    own |= _weights(eh_proj=(HIDDEN, 2 * HIDDEN))
    own = _seeded(own | _under("transformer_layer", _layer_shapes(text, sparse=True)))
    own["eh_proj.weight"] += torch.eye(HIDDEN, 2 * HIDDEN)
    return _under("language_model.model.mtp.layers.0", own)
