"""FlashInfer's Python, for machines without it: `moepad status` runs in vLLM's ROCm image too."""

import enum
from typing import Any

import torch

from moepad.matrix.standins import labels, trtllm_launcher, trtllm_layout
from moepad.matrix.standins.usage import provide, stand_in


@stand_in(labels.FLASHINFER_PYTHON)
def _moe(topk_ids: Any = None, **arguments: Any) -> list[torch.Tensor]:
    mode = trtllm_launcher.FROM_LOGITS if topk_ids is None else trtllm_launcher.PACKED
    if isinstance(topk_ids, tuple):
        mode, (topk_ids, arguments["topk_weights"]) = trtllm_launcher.UNPACKED, topk_ids
    activation = arguments.pop("activation_type", trtllm_launcher.SWIGLU)
    outputs: list[torch.Tensor] = trtllm_launcher.launch(
        routing_input_mode=mode, topk_ids=topk_ids, act_type=activation, **arguments
    )
    return outputs


@stand_in(labels.FLASHINFER_PYTHON)
def row_order(cache: Any, tensor: torch.Tensor, epilogue_tile_m: int, **_: Any) -> torch.Tensor:
    return trtllm_layout.unshuffle_rows(torch.arange(len(tensor), device=tensor.device)).argsort()


def gated_row_order(cache: Any, tensor: torch.Tensor, *args: Any, **_: Any) -> torch.Tensor:
    alternating = torch.arange(len(tensor), device=tensor.device).view(2, -1).T.flatten()
    return alternating[row_order(cache, tensor, *args)]


def install() -> None:
    provide("flashinfer", trtllm_fp4_block_scale_moe=_moe, trtllm_fp4_block_scale_routed_moe=_moe)
    kinds = "Gelu Relu Silu Swiglu Geglu SwigluBias Relu2"
    provide(
        "flashinfer.fused_moe.core",
        ActivationType=enum.IntEnum("ActivationType", kinds, start=0),
        get_w2_permute_indices_with_cache=row_order,
        _maybe_get_cached_w3_w1_permute_indices=gated_row_order,
    )
    provide("flashinfer.fp4_quantization")
