"""A small gpt-oss checkpoint for the server cases, and Transformers' opinion of it."""

from pathlib import Path

import torch

from moepad.matrix.oracle import checkpoint, weights
from moepad.matrix.spec import Experts

LAYERS = 2


def _layer(spec: Experts, index: int, config: dict[str, int]) -> dict[str, torch.Tensor]:
    hidden, heads = spec.hidden, config["num_attention_heads"]
    queries, keys = (config["head_dim"] * n for n in (heads, config["num_key_value_heads"]))
    shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    # The router's bias picks the experts by a wide margin, so that rounding in bfloat16 cannot pick
    # others than the reference does. Their weights still differ from token to token.
    chosen = torch.zeros(spec.count, dtype=torch.bfloat16)
    chosen[index :: spec.count // spec.top_k] = 8
    tensors = {
        "input_layernorm.weight": torch.ones(hidden, dtype=torch.bfloat16),
        "post_attention_layernorm.weight": torch.ones(hidden, dtype=torch.bfloat16),
        "self_attn.sinks": weights.normal(heads, seed=index),
        "mlp.router.weight": weights.normal(spec.count, hidden, seed=index, std=0.5 * hidden**-0.5),
        "mlp.router.bias": chosen,
    }
    for seed, (name, (rows, columns)) in enumerate({**shapes, "o": (hidden, queries)}.items()):
        stem, own = f"self_attn.{name}_proj", 10 * index + seed
        tensors[f"{stem}.weight"] = weights.normal(rows, columns, seed=own, std=columns**-0.5)
        tensors[f"{stem}.bias"] = weights.normal(rows, seed=own, std=0.1)
    named = {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items()}
    return named | checkpoint.gpt_oss_experts(spec, index)


def write(rank: int, scratch: Path, spec: Experts, folder: Path) -> None:
    from safetensors.torch import save_file

    config = checkpoint.model_config(spec, LAYERS)
    checkpoint.write_config(folder, config)
    shape = (config["vocab_size"], spec.hidden)
    tensors = {
        "model.embed_tokens.weight": weights.normal(*shape, seed=1),
        "model.norm.weight": torch.ones(spec.hidden, dtype=torch.bfloat16),
        "lm_head.weight": weights.normal(*shape, seed=2, std=2 * spec.hidden**-0.5),
    }
    for index in range(LAYERS):
        tensors |= _layer(spec, index, config)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def logprobs(rank: int, scratch: Path, folder: Path, texts: list[list[int]]) -> list[list[float]]:
    """The logprob of each token after the first, in float32, with Transformers' dequantiser."""
    from safetensors.torch import load_file
    from transformers import GptOssConfig, GptOssForCausalLM
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    config = GptOssConfig.from_pretrained(folder, attn_implementation="eager")
    del config.quantization_config
    state = load_file(folder / "model.safetensors")
    for name in [name.removesuffix("_blocks") for name in state if name.endswith("_blocks")]:
        packed = (state.pop(f"{name}_{part}") for part in ("blocks", "scales"))
        state[name] = convert_moe_packed_tensors(*packed).cpu()
    model = GptOssForCausalLM.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32
    )
    with torch.no_grad():
        rows = [model(torch.tensor([text])).logits[0].log_softmax(-1) for text in texts]
    return [
        [float(row[position, token]) for position, token in enumerate(text[1:])]
        for row, text in zip(rows, texts, strict=True)
    ]
