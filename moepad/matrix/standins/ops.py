"""vLLM's compiled and Triton ops around the experts, in plain torch."""

import functools
import sys
from typing import Any

import torch

from moepad.matrix.standins import labels, marlin
from moepad.matrix.standins.mixture import top_k
from moepad.matrix.standins.usage import replace_everywhere, stand_in
from moepad.shared.layers import FUSED_MOE


@stand_in(labels.TOP_K)
def topk_softmax(
    weights: torch.Tensor, ids: torch.Tensor, _: Any, logits: torch.Tensor,
    renormalize: bool = False, *unused: Any, **more_unused: Any,
) -> None:  # fmt: skip
    chosen, indices = top_k(logits, ids.shape[1], renormalize)
    weights.copy_(chosen)
    ids.copy_(indices)


@stand_in(labels.TOP_K_PACKING)
def pack_topk(ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (ids.int() << 16) | (weights.bfloat16().view(torch.int16).int() & 0xFFFF)


@stand_in(labels.FP8_QUANTISER)
def scaled_fp8_quant(values: torch.Tensor, scale: torch.Tensor) -> tuple[Any, Any]:
    return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


@stand_in(labels.MARLIN)
def keep_marlin_weights(layer: Any, *tensors: Any) -> tuple[Any, ...]:
    return tensors


@functools.cache
def install(gpu: bool) -> None:
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

    replace_everywhere(_custom_ops.topk_softmax, topk_softmax)
    replace_everywhere(_custom_ops.scaled_fp8_quant, scaled_fp8_quant)
    replace_everywhere(marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin, keep_marlin_weights)
    replace_everywhere(marlin_utils_fp4.prepare_moe_fp4_layer_for_marlin, marlin.keep_fp4_layer)
    for name in ("gptq_marlin_moe_repack", "awq_marlin_moe_repack"):
        replace_everywhere(getattr(_custom_ops, name), marlin.keep_packing)
    if pack := getattr(sys.modules[f"{FUSED_MOE}.utils"], "trtllm_moe_pack_topk_ids_weights", None):
        replace_everywhere(pack, pack_topk)
    if not gpu:
        torch.Tensor.cuda = lambda tensor, *_, **__: tensor  # type: ignore[method-assign]
        vars(torch.accelerator).update(
            current_device_index=lambda: "cpu", empty_cache=lambda: None, synchronize=lambda: None
        )
