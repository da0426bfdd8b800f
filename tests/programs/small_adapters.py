"""A LoRA adapter for a small checkpoint, and the checkpoint with that adapter merged into it."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

RANK = 8


def _pair(rows, columns):
    """Their product is about a third as large as the weights."""
    a, b = torch.randn(RANK, columns) * columns**-0.5, torch.randn(rows, RANK) * 0.3 * RANK**-0.5
    return a.bfloat16().float(), b.bfloat16().float()


def write(rank, scratch, folder, target, adapted):
    """For each matrix whose name matches `adapted`. The adapter goes to `target/adapter`, and the
    merged checkpoint to `target/model` and `target/plain`."""
    torch.manual_seed(0)
    tensors, adapter = load_file(folder / "plain/model.safetensors"), {}
    for key, weight in tensors.items():
        module = key.removesuffix(".weight")
        if weight.ndim != 2 or "vis" in key or not re.search(rf"({adapted})$", module):
            continue
        if module.endswith("embed_tokens"):
            a, b = _pair(*weight.T.shape)
            a *= len(weight) ** 0.5
            weight += (b @ a).T
            own = {"lora_embedding_A": a, "lora_embedding_B": b}
        else:
            a, b = _pair(*weight.shape)
            weight += b @ a
            own = {"lora_A.weight": a, "lora_B.weight": b}
        adapter |= {f"base_model.model.{module}.{name}": each for name, each in own.items()}
    for part in ("model", "plain", "adapter"):
        (target / part).mkdir(parents=True)
    save_file(adapter, target / "adapter/adapter_model.safetensors")
    modules = sorted({key.split(".lora_")[0].rpartition(".")[2] for key in adapter})
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": modules}
    (target / "adapter/adapter_config.json").write_text(json.dumps(config))
    for part in ("model", "plain"):
        shutil.copy(folder / part / "config.json", target / part)
        save_file(tensors, target / part / "model.safetensors", metadata={"format": "pt"})
