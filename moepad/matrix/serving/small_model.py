"""A small gpt-oss or Mixtral checkpoint for the server cases, and Transformers' opinion of it."""

from pathlib import Path
from typing import Any

import torch

from moepad.harness.oracle import checkpoint, weights
from moepad.harness.oracle.tensors import stored
from moepad.harness.spec import Experts

LAYERS = 2


def _norms_and_attention(
    spec: Experts, index: int, config: dict[str, int]
) -> dict[str, torch.Tensor]:
    hidden, heads = spec.hidden, config["num_attention_heads"]
    queries, keys = (config["head_dim"] * n for n in (heads, config["num_key_value_heads"]))
    shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    tensors = {
        "input_layernorm.weight": torch.ones(hidden, dtype=torch.bfloat16),
        "post_attention_layernorm.weight": torch.ones(hidden, dtype=torch.bfloat16),
    }
    for seed, (name, (rows, columns)) in enumerate({**shapes, "o": (hidden, queries)}.items()):
        stem, own = f"self_attn.{name}_proj", 10 * index + seed
        tensors[f"{stem}.weight"] = weights.normal(rows, columns, seed=own, std=columns**-0.5)
        if spec.quant == "gpt-oss":
            tensors[f"{stem}.bias"] = weights.normal(rows, seed=own, std=0.1)
    return tensors


def _gpt_oss_layer(spec: Experts, index: int, config: dict[str, int]) -> dict[str, torch.Tensor]:
    # The router's bias picks the experts by a wide margin, so that rounding in bfloat16 cannot pick
    # others than the reference does. Their weights still differ from token to token.
    chosen = torch.zeros(spec.count, dtype=torch.bfloat16)
    chosen[index :: spec.count // spec.top_k] = 8
    hidden = spec.hidden
    tensors = _norms_and_attention(spec, index, config) | {
        "self_attn.sinks": weights.normal(config["num_attention_heads"], seed=index),
        "mlp.router.weight": weights.normal(spec.count, hidden, seed=index, std=0.5 * hidden**-0.5),
        "mlp.router.bias": chosen,
    }
    named = {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items()}
    return named | checkpoint.gpt_oss_experts(spec, index)


def _mixtral_layer(
    spec: Experts, index: int, config: dict[str, int], dense: bool
) -> dict[str, torch.Tensor]:
    """Its router has no bias, so only a case that picks every expert is safe from rounding."""
    hidden, moe = spec.hidden, "block_sparse_moe"
    tensors = _norms_and_attention(spec, index, config)
    tensors[f"{moe}.gate.weight"] = weights.normal(spec.count, hidden, seed=index, std=hidden**-0.5)
    for number in range(spec.count):
        for name, matrix in zip(
            ("w1", "w3", "w2"), weights.expert(spec, number, index), strict=True
        ):
            parts = {"weight": matrix.dense()} if dense else _compressed_tensors(matrix)
            tensors |= {f"{moe}.experts.{number}.{name}.{key}": t for key, t in parts.items()}
    return {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items()}


def _compressed_tensors(matrix: weights.Projection) -> dict[str, torch.Tensor]:
    return {
        name: t for name, t in stored(matrix).items() if name in ("weight_packed", "weight_scale")
    }


def write(rank: int, scratch: Path, spec: Experts, folder: Path, dense: bool = False) -> None:
    """A Mixtral also gets a copy without quantisation, in `dense/`, for Transformers."""
    from safetensors.torch import save_file

    config, gpt_oss = checkpoint.model_config(spec, LAYERS), spec.quant == "gpt-oss"
    if dense:
        del config["quantization_config"]
    elif not gpt_oss:
        write(rank, scratch, spec, folder / "dense", dense=True)
    checkpoint.write_config(folder, config)
    shape = (config["vocab_size"], spec.hidden)
    tensors = {
        "model.embed_tokens.weight": weights.normal(*shape, seed=1),
        "model.norm.weight": torch.ones(spec.hidden, dtype=torch.bfloat16),
        "lm_head.weight": weights.normal(*shape, seed=2, std=2 * spec.hidden**-0.5),
    }
    for index in range(LAYERS):
        tensors |= (
            _gpt_oss_layer(spec, index, config)
            if gpt_oss
            else _mixtral_layer(spec, index, config, dense)
        )
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _gpt_oss(folder: Path) -> Any:
    """Loads the checkpoint with Transformers' own dequantiser."""
    from safetensors.torch import load_file
    from transformers import GptOssConfig, GptOssForCausalLM
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    config = GptOssConfig.from_pretrained(folder, attn_implementation="eager")
    del config.quantization_config
    state = load_file(folder / "model.safetensors")
    for name in [name.removesuffix("_blocks") for name in state if name.endswith("_blocks")]:
        packed = (state.pop(f"{name}_{part}") for part in ("blocks", "scales"))
        state[name] = convert_moe_packed_tensors(*packed).cpu()
    return GptOssForCausalLM.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32
    )


def logprobs(rank: int, scratch: Path, folder: Path, texts: list[list[int]]) -> list[list[float]]:
    """The logprob of each token after the first, in float32."""
    from transformers import MixtralForCausalLM

    if (folder / "dense").exists():
        model = MixtralForCausalLM.from_pretrained(
            folder / "dense", dtype=torch.float32, experts_implementation="eager"
        )
    else:
        model = _gpt_oss(folder)
    return logprobs_of(model, texts)


def logprobs_of(model: Any, texts: list[list[int]]) -> list[list[float]]:
    with torch.no_grad():
        rows = [model(torch.tensor([text])).logits[0].log_softmax(-1) for text in texts]
    return [
        [float(row[position, token]) for position, token in enumerate(text[1:])]
        for row, text in zip(rows, texts, strict=True)
    ]
