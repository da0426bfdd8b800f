"""Puts the seeded adapter on a case's layer, with vLLM's own LoRA classes."""

from collections.abc import Callable
from typing import Any

import torch

from moepad.harness.modes import Call
from moepad.harness.oracle import weights
from moepad.harness.spec import Case
from moepad.matrix.worker.layer import CaseLayer


def adapt(case: Case, layer: CaseLayer) -> Any:
    """vLLM's LoRA layer around the runner, with the seeded adapter set."""
    from vllm.lora.layers import fused_moe

    parts = {name: part.to(layer.device) for name, part in weights.adapter(case.experts).items()}
    alternating = case.experts.quant == "gpt-oss"
    if alternating or case.fused_adapter:
        adapted = fused_moe.FusedMoE3DWithLoRA(layer.runner)
        halves = torch.stack([parts["gate_b"], parts["up_b"]], 2 if alternating else 1)
        gate_up_b = halves.flatten(1, 2)
        a, b = [parts["gate_up_a"], parts["down_a"]], [gate_up_b, parts["down_b"]]
    else:
        adapted = fused_moe.FusedMoEWithLoRA(layer.runner)
        a = [parts["gate_up_a"], parts["down_a"], parts["gate_up_a"]]
        b = [parts["gate_b"], parts["down_b"], parts["up_b"]]
    adapted.create_lora_weights(1, layer.config.lora_config, layer.config.model_config.hf_config)
    adapted.set_lora(0, a, b)
    return adapted


def with_adapter(case: Case, layer: CaseLayer) -> Callable[[Call], Call]:
    """Adapts the layer. What it returns has a call send every token through the LoRA kernels."""
    from vllm.lora.layers import LoRAMapping
    from vllm.lora.punica_wrapper import get_punica_wrapper

    lora, adapted = layer.config.lora_config, adapt(case, layer)
    punica = get_punica_wrapper(max(map(max, case.batches)), 1, layer.device, lora_config=lora)
    adapted.set_mapping(punica)

    def mapped(call: Call) -> Call:
        def run(
            states: torch.Tensor, logits: torch.Tensor, tokens: tuple[int, ...]
        ) -> torch.Tensor:
            mapping = LoRAMapping((1,) * len(states), (1,))
            punica.update_metadata(
                mapping, [1], lora.max_loras + 1, layer.config.model_config.get_vocab_size()
            )
            return call(states, logits, tokens)

        return run

    return mapped
