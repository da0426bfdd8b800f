"""The seeded weights in each checkpoint format, and the config.json that goes with them."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from moepad.harness.encodings import CHECKPOINTS
from moepad.harness.oracle import weights
from moepad.harness.oracle.tensors import stored
from moepad.harness.parts import GPT_OSS
from moepad.harness.spec import Experts


def model_config(spec: Experts, layers: int = 1) -> dict[str, Any]:
    """A gpt-oss, or for other experts a Mixtral that only carries the quantisation settings."""
    config: dict[str, Any] = {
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
    }
    if quantization := CHECKPOINTS[spec.quant].quantization_config:
        config["quantization_config"] = quantization
    if spec.quant == "gpt-oss":
        config |= GPT_OSS
    return config


def write_config(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def gpt_oss_tensors(experts: Iterable[weights.Expert], layer: int = 0) -> dict[str, torch.Tensor]:
    """All experts in one tensor each, with gate and up rows alternating."""
    stacks: dict[str, list[torch.Tensor]] = {}
    for gate, up, down in experts:
        for name, parts in (("gate_up_proj", (gate, up)), ("down_proj", (down,))):
            for suffix, rows in (
                ("blocks", [part.codes.unflatten(1, (-1, 16)) for part in parts]),
                ("scales", [part.e8m0_scales() for part in parts]),
                ("bias", [part.bias for part in parts if part.bias is not None]),
            ):
                key = f"model.layers.{layer}.mlp.experts.{name}_{suffix}"
                stacks.setdefault(key, []).append(torch.stack(rows, 1).flatten(0, 1))
    return {key: torch.stack(stack) for key, stack in stacks.items()}


def gpt_oss_experts(
    spec: Experts, layer: int = 0, device: torch.device | str = "cpu"
) -> dict[str, torch.Tensor]:
    """At full size that is 3 GB for each rank, which a GPU has to spare and the host may not."""
    experts = (weights.expert(spec, index, layer) for index in range(spec.count))
    return gpt_oss_tensors((expert.to(device) for expert in experts), layer)


def expert_tensors(
    expert: weights.Expert, gated: bool = True
) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Parameter name, shard id and tensor, as a model hands them to vLLM's loader."""
    first = {"w1": expert.gate, "w3": expert.up} if gated else {"w1": expert.up}
    for shard_id, projection in (first | {"w2": expert.down}).items():
        for suffix, tensor in stored(projection).items():
            yield f"{'w2' if shard_id == 'w2' else 'w13'}_{suffix}", shard_id, tensor


def separate_experts(spec: Experts) -> Iterator[tuple[str, str, int, torch.Tensor]]:
    for index in range(spec.count):
        for name, shard_id, tensor in expert_tensors(weights.expert(spec, index)):
            yield name, shard_id, index, tensor
