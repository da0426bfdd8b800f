"""A small generated checkpoint of each architecture whose heads may be padded.

Transformers writes it and is its reference. No TP size of 3 or 6 divides any size here.
"""

import json
import re
from dataclasses import replace

import small_deepseek_v4
import small_mimo
import small_qwen4
import small_sparse_mla
import small_step

from moepad.harness.encodings import CHECKPOINTS

VOCAB, HIDDEN, WINDOW, EXPERTS = 1000, 256, 16, 4
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 640,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_experts_per_tok": EXPERTS,  # all of them, so that rounding cannot choose others
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": 256}
_SHARED = {"shared_expert_intermediate_size": 512}
_DEEPSEEK = {
    "n_routed_experts": EXPERTS,
    "moe_intermediate_size": 256,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
}
_MLA = _DEEPSEEK | {
    "num_key_value_heads": 8,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_V3 = _MLA | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 128,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}  # fmt: skip
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_MROPE |= {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
_YARN = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 4.0, "truncate": False}
_YARN |= {"original_max_position_embeddings": 128, "beta_fast": 32.0, "beta_slow": 1.0}
_QWEN_TOWER = {"vision_config": {"depth": 1, "hidden_size": 128, "intermediate_size": 256,
    "num_heads": 4, "out_hidden_size": 256, "num_position_embeddings": 16}}  # fmt: skip
_GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "head_dim": 64,
}
_GEMMA4 = _GEMMA | {"global_head_dim": 128, "num_global_key_value_heads": 1,
    "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}  # fmt: skip
_GEMMA4_TOWER = {"vision_config": {"num_hidden_layers": 1, "hidden_size": 64,
    "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32,
    "position_embedding_size": 16}}  # fmt: skip
_LLAMA4 = {"head_dim": 128, "num_attention_heads": 20, "num_local_experts": EXPERTS,
    "num_experts_per_tok": 1, "intermediate_size": 256, "intermediate_size_mlp": 640,
    "interleave_moe_layer_step": 2, "no_rope_layer_interval": 2, "attention_chunk_size": 128,
    "attn_temperature_tuning": False}  # fmt: skip

# By name: the architecture, its model type, its language model's settings, and any around those.
MODELS = {
    "granite": ("GraniteMoeForCausalLM", "granitemoe", {"num_local_experts": EXPERTS,
        "num_attention_heads": 4, "tie_word_embeddings": True, "attention_multiplier": 0.125,
        "logits_scaling": 8.0}),
    "mixtral": ("MixtralForCausalLM", "mixtral", {"num_local_experts": EXPERTS,
        "num_attention_heads": 4, "num_key_value_heads": 2}),
    "qwen2": ("Qwen2MoeForCausalLM", "qwen2_moe", _QWEN | _SHARED | {"num_attention_heads": 4}),
    "qwen3": ("Qwen3MoeForCausalLM", "qwen3_moe", _QWEN | {"head_dim": 128, "mlp_only_layers": [0],
        "num_key_value_heads": 2}),
    "qwen3-next": ("Qwen3NextForCausalLM", "qwen3_next", _QWEN | _SHARED | _DELTA_NET),
    "qwen3.5": ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe",
        _QWEN | _SHARED | _DELTA_NET | {"rope_parameters": _MROPE}, _QWEN_TOWER),
    "glm-4.5": ("Glm4MoeForCausalLM", "glm4_moe", _DEEPSEEK | {"head_dim": 128,
        "attention_bias": True, "use_qk_norm": True}),
    "glm-4.7-flash": ("Glm4MoeLiteForCausalLM", "glm4_moe_lite", _V3 | {"num_attention_heads": 10,
        "num_key_value_heads": 10}),
    "gpt-oss": ("GptOssForCausalLM", "gpt_oss", {"num_local_experts": EXPERTS, "head_dim": 64,
        "num_key_value_heads": 2, "intermediate_size": 384, "sliding_window": WINDOW,
        "rope_parameters": _YARN}),
    "deepseek-v2": ("DeepseekV2ForCausalLM", "deepseek_v2", _MLA | {"q_lora_rank": None,
        "n_shared_experts": 2, "norm_topk_prob": False}),
    "deepseek-v3": ("DeepseekV3ForCausalLM", "deepseek_v3", _V3),
    "kimi-k2": ("DeepseekV3ForCausalLM", "deepseek_v3", _V3 | {"num_attention_heads": 4,
        "num_key_value_heads": 4, "routed_scaling_factor": 2.827}),
    "kimi-k2.5": ("KimiK25ForConditionalGeneration", "deepseek_v3", _V3),
    "minimax-m2": ("MiniMaxM2ForCausalLM", "minimax_m2", {"num_local_experts": EXPERTS,
        "head_dim": 128, "rotary_dim": 128, "use_routing_bias": True, "scoring_func": "sigmoid"}),
    "minimax-m3": ("MiniMaxM3SparseForConditionalGeneration",),
    "minimax-m3-text": ("MiniMaxM3SparseForCausalLM",),
    "nemotron-h": ("NemotronHForCausalLM", "nemotron_h", _DEEPSEEK | {"head_dim": 64,
        "hybrid_override_pattern": "M*E-", "num_hidden_layers": 4, "mamba_num_heads": 32,
        "mamba_head_dim": 64, "n_groups": 4, "ssm_state_size": 128, "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 512,
        "time_step_min": 1e-6}),  # to which only Transformers clamps
    "gemma-4": ("Gemma4ForConditionalGeneration", "gemma4", _GEMMA4 | {"enable_moe_block": True,
        "num_experts": EXPERTS, "top_k_experts": EXPERTS, "moe_intermediate_size": 256},
        _GEMMA4_TOWER),
    "llama-4-text": ("Llama4ForCausalLM", "llama4_text", _LLAMA4),
    "llama-4": ("Llama4ForConditionalGeneration", "llama4", _LLAMA4, {"vision_config": {
        "num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 512, "image_size": 56,
        "num_attention_heads": 4, "vision_output_dim": 256, "projector_input_dim": 256,
        "projector_output_dim": 256}}),
    "step-3.5": ("Step3p5ForCausalLM", "step3p7", small_step.TEXT,
        {"vision_config": small_step.TOWER}),
    "step-3.7": ("Step3p7ForConditionalGeneration", "step3p7", small_step.TEXT,
        {"vision_config": small_step.TOWER}),
    "mimo-v2": ("MiMoV2FlashForCausalLM", "mimo_v2_flash", small_mimo.TEXT),
    "mimo-v2.5": ("MiMoV2ForCausalLM", "mimo_v2_flash", small_mimo.TEXT),
    "mimo-v2.5-omni": ("MiMoV2OmniForCausalLM", "mimo_v2_flash", small_mimo.TEXT),
    "qwen3-vl": ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", _QWEN | {"head_dim": 128,
        "rope_parameters": _MROPE | {"partial_rotary_factor": 1.0, "mrope_section": [24, 20, 20]},
        "norm_topk_prob": True},
        {"vision_config": _QWEN_TOWER["vision_config"] | {"deepstack_visual_indexes": [0]}}),
    "glm-4.5v": ("Glm4vMoeForConditionalGeneration", "glm4v_moe", _DEEPSEEK | {"head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4,
            "partial_rotary_factor": 0.5, "mrope_section": [8, 12, 12]}, "use_qk_norm": False},
        {"vision_config": {"depth": 1, "hidden_size": 128, "intermediate_size": 256,
            "num_heads": 4, "out_hidden_size": 256, "image_size": 56}}),
    "qwen3.8": ("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text",
        _QWEN | _SHARED | _DELTA_NET | {"rope_parameters": _MROPE}),
    "qwen3.8-flash-next": ("Qwen4ExpForConditionalGeneration", "qwen4_exp",
        _QWEN | _SHARED | _DELTA_NET | small_qwen4.TEXT, _QWEN_TOWER),
    "llama": ("LlamaForCausalLM", "llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("MistralForCausalLM", "mistral", {"sliding_window": WINDOW, "head_dim": 64}),
    "qwen2-dense": ("Qwen2ForCausalLM", "qwen2", {"num_key_value_heads": 2,
        "tie_word_embeddings": True}),
    "qwen3-dense": ("Qwen3ForCausalLM", "qwen3", {"head_dim": 64}),
    "qwen3.5-dense": ("Qwen3_5ForConditionalGeneration", "qwen3_5",
        _DELTA_NET | {"rope_parameters": _MROPE}, _QWEN_TOWER),
    "gemma": ("GemmaForCausalLM", "gemma", {"head_dim": 64, "num_key_value_heads": 1}),
    "gemma-2": ("Gemma2ForCausalLM", "gemma2", _GEMMA | {"attn_logit_softcapping": None}),
    "gemma-3-text": ("Gemma3ForCausalLM", "gemma3_text", _GEMMA),
    "gemma-3": ("Gemma3ForConditionalGeneration", "gemma3", _GEMMA, {"mm_tokens_per_image": 4,
        "image_token_index": 997, "boi_token_index": 995, "eoi_token_index": 996,
        "vision_config": {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256,
            "num_attention_heads": 4, "image_size": 32, "patch_size": 8,
            "vision_use_head": False}}),
    "gemma-4-dense": ("Gemma4ForConditionalGeneration", "gemma4", _GEMMA4 | {
        "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB,
        "num_hidden_layers": 4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
        "layer_types": _GEMMA["layer_types"] * 2}, _GEMMA4_TOWER),
    **small_deepseek_v4.MODELS,
    **small_sparse_mla.MODELS,
}  # fmt: skip
_AS_PUBLISHED = {
    "step-3.5": small_step.as_step_3_5,
    "step-3.7": small_step.as_step_3_7,
    "mimo-v2": small_mimo.as_flash,
    "mimo-v2.5": small_mimo.as_2_5,
    "mimo-v2.5-omni": small_mimo.as_omni,
}
_TENSORS = {
    "gptq": "qweight qzeros scales",
    "awq": "qweight qzeros scales",
    "compressed-tensors": "weight_packed weight_scale weight_shape",
    "fp8-block": "weight weight_scale_inv",
    "ct-mxfp4": "weight_packed weight_scale",
    "nvfp4": "weight weight_scale weight_scale_2 input_scale",
    "plain": "weight weight_scale",
}
UNLISTED = {
    "phi-3": ("Phi3ForCausalLM", "phi3", {"num_experts_per_tok": None}),
    "olmoe": ("OlmoeForCausalLM", "olmoe", {"num_experts": EXPERTS, "intermediate_size": 384}),
}
"""Architectures that are on no list. Padding is right for the first, and not for the second."""
_LINEAR = re.compile(r"(_proj\w*|\.w[123])\.weight$")
_PLAIN = ("lm_head", "in_proj_ba", "conv1d", "mlp.gate", "shared_expert_gate", "moe.gate")


def _seed(model):
    """Transformers' own start has norms of one and biases of zero, which would hide a wrong cut."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim == 1:
            spread = 1.0 if name.endswith("sinks") else 0.2
            own = tensor.data + spread * noise
        else:
            own = noise * (1.0 if "embed_tokens" in name else tensor.shape[-1] ** -0.5)
            own *= 0.1 if "embed_tokens" in name and "gemma" in model.config.model_type else 1
        tensor.data = own.bfloat16().float()


def _model(name, changes):
    import transformers

    transformers.set_seed(0)  # some vectors start from random values
    _, model_type, text, *outer = (MODELS | UNLISTED)[name]
    text = _COMMON | text | changes
    settings = {"text_config": text, **outer[0]} if outer else text
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return _auto(config).from_config(config)


def _auto(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM


def _quantised(tensors, quant):
    """Every linear layer of the decoder: the tensors as stored, and the weights that they mean."""
    from moepad.harness.oracle import weights
    from moepad.harness.oracle.tensors import stored

    encoding = CHECKPOINTS[quant].encoding
    kept = _TENSORS.get(quant) or _TENSORS[encoding.packing]
    packed, dense = {}, dict(tensors)
    for seed, (key, tensor) in enumerate(sorted(tensors.items())):
        if not _LINEAR.search(key) or any(f"{each}.weight" in key for each in _PLAIN):
            packed[key] = tensor
            continue
        matrix = weights.projection(encoding, *tensor.shape, seed)
        matrix = replace(matrix, unit=matrix.unit / 2)
        dense[key], parts = matrix.dense(), stored(matrix)
        for part in kept.split():
            own = parts[part]
            half = "scale" in part and encoding.values == "int"
            packed[key.removesuffix("weight") + part] = own.bfloat16() if half else own
    return packed, dense


def _announcement(quant, tensors):
    config = json.loads(json.dumps(CHECKPOINTS[quant].quantization_config))
    plain = [key.removesuffix(".weight") for key in tensors if key.endswith(".weight")]
    plain = [name for name in plain if name.endswith(_PLAIN)]
    config.pop("modules_in_block_to_quantize", None)
    if "config_groups" in config:
        config["config_groups"]["group_0"]["targets"] = ["Linear"]
    if "ignore" in config:
        return config | {"ignore": plain}
    if config.get("activation_scheme"):
        config["activation_scheme"] = "dynamic"
    return (
        config if config["quant_method"] == "gptq" else config | {"modules_to_not_convert": plain}
    )


def write(name, folder, quant="", **changes):
    """vLLM's checkpoint goes to `folder/model`, and the weights that it means to `folder/plain`."""
    import torch
    from safetensors.torch import load_file, save_file

    if name.startswith("minimax-m3"):
        import small_minimax_m3

        small_minimax_m3.write(MODELS[name][0], folder, quant, **changes)
        return
    if name in small_deepseek_v4.MODELS:  # which Transformers does not write as they are published
        # Its GPU kernels take only FP8 projections, and select at least 512 tokens.
        own = {"fp8": True, "index_topk": 512} if torch.cuda.is_available() else {}
        small_deepseek_v4.write(name, folder, **own | changes)
        return
    if name == "qwen3.8-flash-next" and torch.cuda.is_available():
        # Its GPU kernel selects at least 512 blocks of 4.
        changes |= {"indexer_budget": 2048, "max_position_embeddings": 4096}
    model = _model(name, changes)
    _seed(model)
    model.save_pretrained(folder / "plain")
    config = json.loads((folder / "plain/config.json").read_text())
    tensors = load_file(folder / "plain/model.safetensors")
    if quant:
        config["quantization_config"] = _announcement(quant, tensors)
        tensors, dense = _quantised(tensors, quant)
        save_file(dense, folder / "plain/model.safetensors", metadata={"format": "pt"})
    if name == "kimi-k2":
        config["model_type"] = "kimi_k2"
    if name == "kimi-k2.5":  # its language model is DeepSeek-V3's
        config = {"model_type": "kimi_k25", "text_config": config}
        tensors = {f"language_model.{key}": tensor for key, tensor in tensors.items()}
    if name == "gemma-3":  # as published
        tensors = {
            re.sub("^vision_tower", r"\g<0>.vision_model", key): t for key, t in tensors.items()
        }
    if name == "qwen3-vl":  # as published, its stacked experts are transposed
        tensors = {key: t.mT.contiguous() if "experts" in key else t for key, t in tensors.items()}
    (folder / "model").mkdir()
    if name in _AS_PUBLISHED:
        config, tensors = _AS_PUBLISHED[name](config, tensors, folder / "model")
    config["architectures"] = [(MODELS | UNLISTED)[name][0]]
    (folder / "model/config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model/model.safetensors", metadata={"format": "pt"})


def reference(folder):
    import torch
    from transformers import AutoConfig

    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    auto = _auto(AutoConfig.from_pretrained(folder / "plain"))
    return auto.from_pretrained(folder / "plain", dtype=torch.float32, **plain)
