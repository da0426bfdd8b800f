"""MiMo-V2-Flash and MiMo-V2.5 as they are published, from what Transformers writes of the first."""

import json
import re

TEXT = {
    "head_dim": 192,
    "v_head_dim": 128,
    "num_attention_heads": 16,
    "layer_types": ["full_attention", "sliding_attention"],
    "sliding_window": 16,
    "n_routed_experts": 8,  # vLLM wants one for each rank
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 256,
}
BLOCK = 128
_CONFIG_CLASS = """from transformers import PreTrainedConfig


class Config(PreTrainedConfig):
    model_type = "mimo_v2"
"""
"""Neither vLLM nor Transformers has a class for MiMo-V2.5, so it needs `trust_remote_code`."""
_QKV = re.compile(r"(.*self_attn)\.q_proj\.weight")


def as_flash(config, tensors, folder):
    ropes = config.pop("rope_parameters")
    config |= {
        "hybrid_layer_pattern": [int("sliding" in kind) for kind in config["layer_types"]],
        "moe_layer_freq": [int(kind == "sparse") for kind in config["mlp_layer_types"]],
        "swa_num_attention_heads": config["num_attention_heads"],
        "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        "swa_head_dim": config["head_dim"],
        "swa_v_head_dim": config["v_head_dim"],
        "sliding_window_size": config["sliding_window"],
        "add_swa_attention_sink_bias": True,
        "layernorm_epsilon": config["rms_norm_eps"],
        "rope_theta": ropes["full_attention"]["rope_theta"],
        "swa_rope_theta": ropes["sliding_attention"]["rope_theta"],
        "partial_rotary_factor": ropes["full_attention"]["partial_rotary_factor"],
    }
    del config["layer_types"], config["mlp_layer_types"]
    return config, tensors


def as_2_5(config, tensors, folder):
    """With q, k and v apart. `in_fp8_chunks` fuses them, as the published one has them."""
    config, tensors = as_flash(config, tensors, folder)
    (folder / "configuration.py").write_text(_CONFIG_CLASS)
    own = {"model_type": "mimo_v2", "auto_map": {"AutoConfig": "configuration.Config"}}
    return config | own, tensors


def _tower():
    import torch

    generator, width, inner = torch.Generator().manual_seed(0), 128, 256
    linears = {"attn.qkv": (8 * 64, width), "attn.proj": (width, 4 * 64)}
    linears |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    linears["mlp.down_proj"] = (width, inner)
    block = {f"{name}.weight": shape for name, shape in linears.items()}
    block |= {f"{name}.bias": shape[:1] for name, shape in linears.items()}
    block |= dict.fromkeys(("norm1.weight", "norm2.weight"), (width,))
    shapes = {f"blocks.{n}.{name}": shape for n in (0, 1) for name, shape in block.items()}
    shapes |= {"blocks.1.attn.sinks": (4,), "patch_embed.proj.weight": (width, 3, 2, 16, 16)}
    shapes |= {"merger.ln_q.weight": (width,), "merger.mlp.0.weight": (4 * width, 4 * width)}
    shapes["merger.mlp.2.weight"] = (256, 4 * width)
    noise = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {f"visual.{name}": each * each[0].numel() ** -0.5 for name, each in noise.items()}


def as_omni(config, tensors, folder):
    """The published config names MiMoV2ForCausalLM, and vLLM goes by its `vision_config`."""
    config, tensors = as_2_5(config, tensors, folder)
    tower = {"depth": 2, "hidden_size": 128, "intermediate_size": 256, "out_hidden_size": 256}
    tower |= {"num_heads": 4, "num_key_value_heads": 2, "fullatt_block_indexes": [0]}
    return config | {"vision_config": tower | {"use_sink": True}}, tensors | _tower()


def mtp(text, tensors):
    """A sliding-window layer with a dense MLP."""
    import small_drafts as drafts

    last = drafts._layer(tensors, text["num_hidden_layers"] - 1)
    own = {key: each for key, each in last.items() if key.startswith(("self_attn", "input"))}
    own |= {key: each for key, each in drafts._layer(tensors, 0).items() if key.startswith("mlp.")}
    own |= drafts._norms("enorm", "hnorm", "pre_mlp_layernorm", "final_layernorm")
    return drafts._under("model.mtp.layers.0", own | {"eh_proj.weight": drafts._embedding_first()})


def _in_blocks(matrix):
    """Each block of rows is first given a size of its own, so that a wrong scale shows."""
    import torch

    blocks = torch.nn.functional.pad(matrix, (0, 0, 0, -len(matrix) % BLOCK))
    blocks = blocks.unflatten(0, (-1, BLOCK)).unflatten(2, (-1, BLOCK))
    blocks = blocks * (0.5 + torch.rand(len(blocks), 1, 1, 1))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).flatten(2).flatten(0, 1)[: len(matrix)]
    return codes.to(torch.float8_e4m3fn).view(torch.uint8), scales[:, 0, :, 0]


def in_fp8_chunks(rank, scratch, source, target, fused):
    """q, k and v are quantised together, in a chunk for each KV head of a full-attention layer.
    MiMo-V2.5 stores the chunks in turn, and MiMo-V2-Flash takes each apart again."""
    import shutil

    import torch
    from safetensors.torch import load_file, save_file

    torch.manual_seed(0)
    shutil.copytree(source, target)
    config = json.loads((target / "config.json").read_text())
    tensors, count = load_file(source / "model.safetensors"), config["num_key_value_heads"]
    for layer in [found[1] for name in tensors if (found := _QKV.fullmatch(name))]:
        parts = [tensors.pop(f"{layer}.{each}_proj.weight").chunk(count) for each in "qkv"]
        chunks = [_in_blocks(torch.cat(chunk)) for chunk in zip(*parts, strict=True)]
        codes, scales = map(torch.stack, zip(*chunks, strict=True))
        rows = [codes.shape[1]] if fused else [len(part[0]) for part in parts]
        pieces = codes.split(rows, 1), scales.split([-(-n // BLOCK) for n in rows], 1)
        for name, code, scale in zip(["qkv"] if fused else "qkv", *pieces, strict=True):
            code = code.flatten(0, 1).clone().view(torch.float8_e4m3fn)
            tensors[f"{layer}.{name}_proj.weight"] = code
            tensors[f"{layer}.{name}_proj.weight_scale_inv"] = scale.flatten(0, 1).clone()
    plain = [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "ignored_layers": [name for name in plain if f"{name}.weight_scale_inv" not in tensors],
    }
    if fused:
        config["attention_projection_layout"] = "fused_qkv"
    (target / "config.json").write_text(json.dumps(config))
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
