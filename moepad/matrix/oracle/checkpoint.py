"""The seeded weights in each checkpoint format, and the config.json that goes with them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from moepad.matrix.oracle import weights
from moepad.matrix.spec import Experts

_QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_QUANTIZATION: dict[str, dict[str, Any]] = {
    "gpt-oss": {"quant_method": "mxfp4"},
    "mxfp4": {"quant_method": "mxfp4"},
    "fp8": {"quant_method": "fp8", "activation_scheme": "static"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": []},
    "quark-w4a4": {
        "quant_method": "quark",
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "exclude": [],
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "global_quant_config": {
            "weight": {**_QUARK_FP4, "is_dynamic": False},
            "input_tensors": {**_QUARK_FP4, "is_dynamic": True},
        },
    },
}


def model_config(spec: Experts, layers: int = 1) -> dict[str, Any]:
    """A gpt-oss, or for other experts a Mixtral that only carries the quantisation settings."""
    config = {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "dtype": "bfloat16",
        "vocab_size": 256,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "max_position_embeddings": 2048,
        "num_hidden_layers": layers,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "hidden_size": spec.hidden,
        "intermediate_size": spec.intermediate,
        "num_local_experts": spec.count,
        "num_experts_per_tok": spec.top_k,
        "quantization_config": _QUANTIZATION[spec.quant],
    }
    if spec.quant == "gpt-oss":
        config |= {
            "architectures": ["GptOssForCausalLM"],
            "model_type": "gpt_oss",
            "sliding_window": 128,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 150000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 512,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "truncate": False,
            },
        }
    return config


def write_config(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def gpt_oss_experts(spec: Experts, layer: int = 0) -> dict[str, torch.Tensor]:
    """All experts in one tensor each, with gate and up rows alternating."""
    stacks: dict[str, list[torch.Tensor]] = {}
    for index in range(spec.count):
        gate, up, down = weights.expert(spec, index, layer)
        for name, parts in (("gate_up_proj", (gate, up)), ("down_proj", (down,))):
            for suffix, rows in (
                ("blocks", [part.codes.unflatten(1, (-1, 16)) for part in parts]),
                ("scales", [part.e8m0_scales() for part in parts]),
                ("bias", [part.bias for part in parts if part.bias is not None]),
            ):
                key = f"model.layers.{layer}.mlp.experts.{name}_{suffix}"
                stacks.setdefault(key, []).append(torch.stack(rows, 1).flatten(0, 1))
    return {key: torch.stack(stack) for key, stack in stacks.items()}


def _tensors(spec: Experts, projection: weights.Projection) -> dict[str, torch.Tensor]:
    def scalar(value: float) -> torch.Tensor:
        return torch.tensor(value, dtype=torch.float32, device="cpu")

    if spec.quant == "nvfp4":
        return {
            "weight": projection.codes,
            "weight_scale": projection.factors.to(torch.float8_e4m3fn),
            "weight_scale_2": scalar(projection.unit),
            "input_scale": scalar(2**-4),
        }
    if spec.quant == "fp8":
        # A scale of 1/32 of the unit puts the largest value at 384, near FP8's limit as is usual.
        scale = projection.unit / 32
        return {
            "weight": (projection.dense() / scale).to(torch.float8_e4m3fn),
            "weight_scale": scalar(scale),
            "input_scale": scalar(2**-3),
        }
    return {"weight": projection.codes, "weight_scale": projection.e8m0_scales()}


def separate_experts(spec: Experts) -> Iterator[tuple[str, str, int, torch.Tensor]]:
    """Parameter name, shard id, expert and tensor, as a model hands them to vLLM's loader."""
    shards = (("w13", "w1"), ("w13", "w3"), ("w2", "w2"))
    for index in range(spec.count):
        for (stem, shard_id), projection in zip(shards, weights.expert(spec, index), strict=True):
            for suffix, tensor in _tensors(spec, projection).items():
                yield f"{stem}_{suffix}", shard_id, index, tensor
