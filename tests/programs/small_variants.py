"""A small checkpoint with other weights, with another layer, or in another format."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

_MISTRALS_NAMES = {
    "model.": "", "lm_head": "output", "embed_tokens": "tok_embeddings", "self_attn": "attention",
    "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm",
    "mlp": "feed_forward", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3",
    **{f"{each}_proj": f"w{each}" for each in "qkvo"},
}  # fmt: skip


def negate(rank, scratch, source, target):
    tensors = load_file(source / "model.safetensors")
    save_file({name: -tensor for name, tensor in tensors.items()}, target / "model.safetensors")
    (target / "config.json").write_text((source / "config.json").read_text())


def add_shared_expert(rank, scratch, source, target):
    """To the last layer of a Qwen3-MoE. vLLM has such a layer, and Transformers has none."""
    tensors = load_file(source / "model.safetensors")
    mlp, config = "model.layers.1.mlp", json.loads((source / "config.json").read_text())
    for name in ("gate_proj", "up_proj", "down_proj"):
        tensors[f"{mlp}.shared_expert.{name}.weight"] = (
            2 * tensors[f"{mlp}.experts.0.{name}.weight"]
        )
    tensors[f"{mlp}.shared_expert_gate.weight"] = tensors[f"{mlp}.gate.weight"][:1].clone()
    save_file(tensors, target / "model.safetensors")
    config["shared_expert_intermediate_size"] = config["moe_intermediate_size"]
    (target / "config.json").write_text(json.dumps(config))


def in_mistrals_format(rank, scratch, source, target):
    """Its rotary embedding pairs neighbouring rows of q and k, where Transformers' pairs halves."""
    config, tensors = json.loads((source / "config.json").read_text()), {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        for theirs, own in _MISTRALS_NAMES.items():
            name = name.replace(theirs, own)
        tensors[name] = tensor
    save_file(tensors, target / "consolidated.safetensors")
    shutil.copy(source / "config.json", target)


def add_kv_scales(rank, scratch, source, target):
    """One for each head, as compressed-tensors stores them."""
    config = json.loads((source / "config.json").read_text())
    tensors = load_file(source / "model.safetensors")
    scheme = {"type": "float", "num_bits": 8, "strategy": "attn_head", "symmetric": True}
    method = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
    config["quantization_config"] = method | {"kv_cache_scheme": scheme}
    for layer in range(config["num_hidden_layers"]):
        for part in "qkv":
            heads = config["num_attention_heads" if part == "q" else "num_key_value_heads"]
            tensors[f"model.layers.{layer}.self_attn.{part}_scale"] = torch.ones(heads, 1, 1)
    save_file(tensors, target / "model.safetensors")
    (target / "config.json").write_text(json.dumps(config))
