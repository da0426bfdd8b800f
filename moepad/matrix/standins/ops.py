"""vLLM's compiled and Triton ops around the experts, in plain torch."""

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from moepad.harness.spec import Case
from moepad.matrix.standins import labels, marlin
from moepad.matrix.standins.mixture import top_k
from moepad.matrix.standins.usage import installing, replace_everywhere, stand_in
from moepad.shared.fix import Function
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


def _on_marlin(*kinds: str) -> Callable[[Case], bool]:
    return lambda case: case.in_vllm and case.experts.encoding.kind in kinds


_OPS, _FP4 = "vllm._custom_ops", "vllm.model_executor.layers.quantization.utils.marlin_utils_fp4"
_REPLACED: tuple[tuple[str, str, Function, Callable[[Case], bool]], ...] = (
    (_OPS, "topk_softmax", topk_softmax, lambda _: True),
    (_OPS, "scaled_fp8_quant", scaled_fp8_quant, lambda case: "fp8" in case.experts.quant),
    (_OPS, "gptq_marlin_moe_repack", marlin.keep_packing, _on_marlin("int")),
    (_OPS, "awq_marlin_moe_repack", marlin.keep_packing, _on_marlin("int")),
    (_FP4, "prepare_moe_mxfp4_layer_for_marlin", keep_marlin_weights, _on_marlin("mxfp4")),
    # Only the releases that do not pad compressed-tensors MXFP4 have this one.
    (
        _FP4,
        "prepare_moe_fp4_layer_for_marlin",
        marlin.keep_fp4_layer,
        lambda case: case.experts.quant == "ct-mxfp4",
    ),
)
"""Each function of vLLM's by its module and name, its stand-in, and the cases that may need it."""


@functools.cache
def install(gpu: bool) -> None:
    for module, name, replacement, needed in _REPLACED:
        with installing(name, needed):
            replace_everywhere(getattr(import_module(module), name), replacement)
    utils = sys.modules.get(f"{FUSED_MOE}.utils")
    if pack := getattr(utils, "trtllm_moe_pack_topk_ids_weights", None):
        replace_everywhere(pack, pack_topk)
    if not gpu:
        torch.Tensor.cuda = lambda tensor, *_, **__: tensor  # type: ignore[method-assign]
        vars(torch.accelerator).update(
            current_device_index=lambda: "cpu", empty_cache=lambda: None, synchronize=lambda: None
        )
