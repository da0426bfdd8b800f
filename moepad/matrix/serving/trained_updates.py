"""The trained model's sparse update: in vLLM's workers, and in Transformers for the reference."""

from pathlib import Path
from typing import Any

import torch

from moepad.matrix.serving.small_model import logprobs_of
from moepad.shared.patching import module_exists

_SPARSE = "vllm.model_executor.model_loader.checkpoint_weight_patch"
_SILENCED = {
    "block_sparse_moe.output_linear.weight": (slice(140, 200), slice(310, 370)),
    "mlp.down_proj.weight": (slice(740, 800), slice(1120, 1180)),
    "self_attn.o_proj.weight": (slice(376, 392),),
}
"""The columns that the update sets to zero, in every layer that has such a matrix. Each run spans
two ranks in one of the cases."""


class Updates:
    """A worker extension."""

    def patch_columns(self: Any) -> bool:
        if not module_exists(_SPARSE):
            return False
        from vllm.model_executor.model_loader import checkpoint_weight_patch as sparse

        config = self.vllm_config.model_config.hf_config
        hidden = config.hidden_size
        rows = (hidden, config.intermediate_size)
        shapes: dict[str, tuple[int, ...]]
        if experts := getattr(config, "num_local_experts", 0):
            shapes = {"block_sparse_moe.output_linear.weight": (experts, *rows)}
        else:
            shapes = {"mlp.down_proj.weight": rows}
        for stem, shape in (shapes | {"self_attn.o_proj.weight": (hidden, hidden)}).items():
            places = torch.arange(torch.Size(shape).numel()).view(shape)
            indices = torch.cat([places[..., columns] for columns in _SILENCED[stem]], -1).flatten()
            zeros = torch.zeros(len(indices), dtype=torch.bfloat16)
            for layer in range(config.num_hidden_layers):
                name = f"model.layers.{layer}.{stem}"
                patch = sparse.CheckpointWeightPatch(name, shape, zeros.dtype, zeros, indices)
                sparse.load_checkpoint_weight_patches(self.get_model(), [patch])
        return True


def logprobs(
    rank: int, scratch: Path, folder: Path, texts: list[list[int]]
) -> dict[bool, list[list[float]]]:
    """Transformers' own, in float32, by whether the update is applied."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    before = logprobs_of(model, texts)
    for name, weight in model.named_parameters():
        stem = name.replace("experts.down_proj", "output_linear.weight").split(".", 3)[-1]
        for columns in _SILENCED.get(stem, ()):
            weight.data[..., columns] = 0
    return {False: before, True: logprobs_of(model, texts)}
