"""A draft for each of the small checkpoints.

An MTP layer is a copy of its target's last layer, and reads mostly the next token's embedding. So
for a target of one layer, it is usually right.
"""

import json
import re
import shutil

import small_mimo
import small_minimax_m3
import small_models
import small_qwen4
import small_step
import torch
from safetensors.torch import load_file, save_file

HIDDEN = small_models.HIDDEN
_DRAFT_VOCAB = 500


def _noise(*shape):
    return (torch.randn(shape) * shape[-1] ** -0.5).bfloat16().float()


def _norms(*names, around=1.0, spread=0.2):
    return {f"{name}.weight": around + spread * torch.randn(HIDDEN) for name in names}


def _embedding_first():
    """The projection of the next token's embedding and the last hidden state."""
    return torch.cat([torch.eye(HIDDEN), 0.05 * _noise(HIDDEN, HIDDEN)], 1)


def _read(folder):
    config = json.loads((folder / "config.json").read_text())
    return config, load_file(folder / "model.safetensors")


def _save(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _layer(tensors, index):
    """The tensors of one decoder layer, by their names within it."""
    found = (re.fullmatch(rf"(?!.*vis).*layers\.{index}\.(.*)", name) for name in tensors)
    return {each[1]: tensors[each[0]] for each in found if each}


def _under(prefix, tensors):
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _deepseek_mtp(text, tensors):
    count = text["num_hidden_layers"]
    text["num_nextn_predict_layers"] = 1
    own = _norms("enorm", "hnorm", spread=0) | {
        "eh_proj.weight": _embedding_first(),
        "embed_tokens.weight": tensors["model.embed_tokens.weight"],
        "shared_head.norm.weight": tensors["model.norm.weight"],
        "shared_head.head.weight": tensors["lm_head.weight"],
    }
    return _under(f"model.layers.{count}", _layer(tensors, count - 1) | own)


def _glm5_next_mtp(text, tensors):
    """Its layer has one residual stream, and no embedding or head of its own."""
    count = text["num_hidden_layers"]
    text["num_nextn_predict_layers"] = 1
    own = {name: each for name, each in _layer(tensors, count - 1).items() if "hc_" not in name}
    own |= _norms("enorm", "hnorm", "shared_head.norm") | {"eh_proj.weight": _embedding_first()}
    return _under(f"model.language_model.layers.{count}", own)


def _qwen_mtp(text, tensors):
    text["num_nextn_predict_layers"] = text["mtp_num_hidden_layers"] = 1
    own = _norms("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding", around=0)
    own["fc.weight"] = _embedding_first()
    return _under("mtp", own | _under("layers.0", _layer(tensors, text["num_hidden_layers"] - 1)))


def _nemotron_mtp(text, tensors):
    text |= {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"}
    first = _layer(tensors, 1) | _norms("enorm", "hnorm") | {"eh_proj.weight": _embedding_first()}
    last = _layer(tensors, 2) | _norms("final_layernorm")
    return _under("mtp.layers.0", first) | _under("mtp.layers.1", last)


def _gemma_assistant(config, tensors):
    """A checkpoint of its own. Its layers have queries alone, for the target's keys and values."""
    text = config["text_config"] | {"enable_moe_block": False, "num_kv_shared_layers": 2}
    unused = re.compile(r"[kv]_(proj|norm)|router|experts|layernorm_\d")
    own = _norms("model.norm") | {
        "model.embed_tokens.weight": _noise(small_models.VOCAB, HIDDEN),
        "pre_projection.weight": _noise(HIDDEN, 2 * HIDDEN),
        "post_projection.weight": _noise(HIDDEN, HIDDEN),
    }
    for index in range(2):
        layer = {
            key: each for key, each in _layer(tensors, index).items() if not unused.search(key)
        }
        own |= _under(f"model.layers.{index}", layer)
    outer = {"model_type": "gemma4_assistant", "architectures": ["Gemma4AssistantForCausalLM"]}
    outer |= {"backbone_hidden_size": HIDDEN, "tie_word_embeddings": True}
    return outer | {"text_config": text | {"vocab_size_per_layer_input": 0}}, own


def add_mtp(rank, scratch, source, target):
    """`target` is the model with its MTP layer. Gemma-4's draft goes to `target/assistant`."""
    torch.manual_seed(0)
    config, tensors = _read(source)
    text, kind = config.get("text_config", config), config["model_type"]
    if kind == "gemma4":
        _save(target, config, tensors)
        _save(target / "assistant", *_gemma_assistant(config, tensors))
        return
    writers = {"qwen": _qwen_mtp, "nemo": _nemotron_mtp, "mini": small_minimax_m3.mtp}
    writers |= {"glm5": _glm5_next_mtp, "step": small_step.mtp, "mimo": small_mimo.mtp}
    writers |= {"qwen": small_qwen4.mtp} if kind == "qwen4_exp" else {}
    mtp = writers.get(kind[:4], _deepseek_mtp)(text, tensors)
    if quantisation := config.get("quantization_config"):
        plain = (name.removesuffix(".weight") for name in mtp)
        plain = [name for name in plain if name.endswith(("fc", "eh_proj", "mlp.gate"))]
        quantisation["modules_to_not_convert"] += plain
    _save(target, config, tensors | mtp)
    for code in source.glob("*.py"):  # the class of its config
        shutil.copy(code, target)


def write_eagle(rank, scratch, source, target, method):
    """From the first layer of the model in `source`. EAGLE3's has a smaller vocabulary."""
    torch.manual_seed(0)
    config, tensors = _read(source)
    layer, config["num_hidden_layers"] = _layer(tensors, 0), 1
    config.pop("layer_types", None)
    if config["model_type"] == "llama4_text":  # which has no experts, and keeps its first norm
        config |= {"moe_layers": [], "interleave_moe_layer_step": 0, "no_rope_layers": [1]}
        config |= dict.fromkeys(("yoco_global_kv_layer", "yoco_local_kv_layer"))
        config["draft_vocab_size"] = config["vocab_size"]
        own = _norms("norm") | {"fc.weight": _embedding_first()}
        _save(target, config, _under("layers.0", layer) | own)
        return
    if method == "eagle":
        del layer["input_layernorm.weight"]
        _save(target, config, _under("layers.0", layer) | {"fc.weight": _embedding_first()})
        return
    for name, tensor in layer.items():  # they read the embedding and the hidden state together
        if re.search(r"\b([qkv]|q_a|kv_a)_proj\w*\.weight", name):
            layer[name] = _noise(len(tensor), 2 * HIDDEN)
    own = _norms("norm") | {
        "fc.weight": _noise(HIDDEN, 2 * HIDDEN),
        "lm_head.weight": _noise(_DRAFT_VOCAB, HIDDEN),
        "d2t": torch.arange(_DRAFT_VOCAB),
    }
    config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [1, 2]}
    config["eagle_aux_hidden_state_layer_ids"] = [1, 2]
    if "kv_lora_rank" in config:  # as published: vLLM would take `deepseek_v3` for an MTP draft
        config |= {"model_type": "kimi_k2", "architectures": ["Eagle3DeepseekV2ForCausalLM"]}
    config["draft_vocab_size"] = _DRAFT_VOCAB
    _save(target, config, own | _under("midlayer", layer | _norms("hidden_norm")))


def write_blockwise(rank, scratch, source, target, method):
    """A draft that proposes a whole block at once, from the layers of the model in `source`.
    DSpark's is in the format of Speculators, and DFlash's has attention sinks."""
    torch.manual_seed(0)
    config, tensors = _read(source)
    layers = {name.removeprefix("model."): t for name, t in tensors.items() if ".layers." in name}
    own = layers | _norms("norm", "hidden_norm") | {"fc.weight": _noise(HIDDEN, 2 * HIDDEN)}
    if method == "dflash":
        block = {"mask_token_id": 7, "target_layer_ids": [0, 1], "attention_sink_bias": True}
        for layer in range(config["num_hidden_layers"]):
            sinks = 3 + 2 * torch.randn(config["num_attention_heads"])
            own[f"layers.{layer}.self_attn.attention_sink_bias"] = sinks
        _save(target, config | {"architectures": ["DFlashDraftModel"], "dflash_config": block}, own)
        return
    own |= {
        "markov_head.markov_w1.weight": _noise(config["vocab_size"], 16),
        "markov_head.markov_w2.weight": _noise(config["vocab_size"], 16),
    }
    proposal = {"proposal_methods": [{"speculative_tokens": 2}], "verifier": {"name_or_path": ""}}
    outer = {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": method,
        "speculators_config": proposal | {"algorithm": method},
        "transformer_layer_config": config,
        "aux_hidden_state_layer_ids": [1, 2],
        "mask_token_id": 7,
        "markov_rank": 16,
        "block_size": 3,
    }
    _save(target, outer, own)
