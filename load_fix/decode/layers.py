"""Which of vLLM's layers the decode kernels can run, and where such a layer keeps its tensors."""

from typing import Any

import torch
from torch import Tensor

from moepad.load_fix.decode.matrices import Matrices, Matrix
from moepad.shared.formats import orders_activations, weight_and_scale
from moepad.shared.layers import matrix_tensors
from moepad.shared.plan import ALIGN_SHARDS
from moepad.shared.state import state_of

_UP_FIRST = {
    "TritonExperts": False,
    "TritonOrDeepGemmExperts": False,
    "TritonOrCutlassExperts": False,
    "DeepGemmExperts": False,
    "CutlassExpertsFp8": False,
    "FlashInferExperts": True,
    "MarlinExperts": False,
}
"""vLLM's kernels whose order of weights is known, and whether the up rows come first."""
_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_CHANGE_SILU = (
    *("swiglu_limit", "swiglu_alpha", "swiglu_beta"),
    *("gemm1_clamp_limit", "gemm1_alpha", "gemm1_beta"),
)
_BLOCKS = (32, 64, 128, 256)


class NotCoveredError(Exception):
    """The message ends the sentence "It does not cover ..."."""


def _require_plain_experts(layer: Any) -> None:
    from vllm import envs

    config, kernel = layer.moe_config, layer.quant_method.moe_kernel
    if kernel is None or type(kernel.fused_experts).__name__ not in _UP_FIRST:
        own = kernel.fused_experts if kernel else layer.quant_method
        raise NotCoveredError(f"the weights of {type(own).__name__}")
    owners = (layer, config, kernel.fused_experts.quant_config)
    obstacles = {
        "tokens that travel between ranks": "NoDPEP" not in type(kernel.prepare_finalize).__name__,
        f"the activation {config.activation.value}": config.activation.value != "silu",
        "a clamped or scaled SiLU": any(
            getattr(owner, name, None) is not None for owner in owners for name in _CHANGE_SILU
        ),
        "biases": config.has_bias,
        "routing weights on the input": layer.apply_router_weight_on_input,
        "LoRA": config.is_lora_enabled,
        "batch invariance": envs.VLLM_BATCH_INVARIANT,
    }
    if found := next((words for words, applies in obstacles.items() if applies), None):
        raise NotCoveredError(found)


def _in_blocks(layer: Any, stem: str, weights: Tensor, scales: Tensor, block: list[int]) -> Matrix:
    """Where TP cuts a block, vLLM repeats each scale along both axes. Along the hidden size one
    of them will do, and allows larger tiles."""
    repeats = getattr(layer.quant_method, "weight_scale_refine", None) or (1, 1)
    down, across = (1, repeats[1]) if stem == "w13" else (repeats[0], 1)
    return Matrix(weights, scales[:, ::down, ::across], (block[0] * down, block[1] * across))


def _on_marlin(layer: Any, stem: str) -> Matrix:
    kernel, tensors = layer.quant_method.moe_kernel.fused_experts, matrix_tensors(layer, stem)
    quant = kernel.quant_config
    has_8_bit_inputs = getattr(kernel, "input_dtype", None) or quant.quant_dtype
    if not quant.use_int4_w4a16 or has_8_bit_inputs or orders_activations(layer.quant_method):
        raise NotCoveredError("Marlin, except for int4 in its own order with 16-bit activations")
    weights, scales = weight_and_scale(tensors)
    inputs, outputs = 16 * weights.shape[1], weights.shape[2] // 2
    if scales is None or inputs % (16 * scales.shape[1]) or inputs % 64 or outputs % 64:
        raise NotCoveredError("these sizes on Marlin")
    # GPTQ's own zero points are all 8, and vLLM does not convert them.
    has_zeros = quant.w1_zp is not None
    zeros = tensors.get("qzeros", tensors.get("weight_zero_point")) if has_zeros else None
    return Matrix(weights, scales, (1, inputs // scales.shape[1]), zeros)


def _in_rows(layer: Any, stem: str) -> Matrix:
    weights = getattr(layer, f"{stem}_weight")
    quant = layer.quant_method.moe_kernel.fused_experts.quant_config
    if weights.ndim == 3 and weights.stride(2) == 1:
        if weights.dtype == layer.moe_config.in_dtype and quant.quant_dtype is None:
            return Matrix(weights)
        name = f"{stem}_weight_scale"
        scales = getattr(layer, f"{name}_inv", getattr(layer, name, None))
        if weights.dtype in _FP8 and scales is not None and scales.dtype == torch.float32:
            (experts, rows, _), block = weights.shape, quant.block_shape
            if block and all(size in _BLOCKS for size in block):
                return _in_blocks(layer, stem, weights, scales, block)
            if not block and scales.numel() in (experts, experts * rows):
                return Matrix(weights, scales.view(experts, -1, 1).expand(-1, rows, -1))
    raise NotCoveredError(f"these weights of {weights.dtype}")


def matrices_of(layer: Any) -> Matrices:
    """Those that the RoutedExperts holds now. Raises NotCoveredError."""
    _require_plain_experts(layer)
    kernel = type(layer.quant_method.moe_kernel.fused_experts).__name__
    read = _on_marlin if kernel == "MarlinExperts" else _in_rows
    w13, w2, state = read(layer, "w13"), read(layer, "w2"), state_of(layer.moe_config)
    width = 16 * w2.weights.shape[1] if read is _on_marlin else w2.weights.shape[2]
    hidden = 16 * w13.weights.shape[1] if read is _on_marlin else w13.weights.shape[2]
    if hidden != layer.moe_config.hidden_dim:
        raise NotCoveredError("a kernel that pads the hidden size itself")
    if width % w13.block[0]:
        raise NotCoveredError("a block that has both gate and up rows")
    # Only of its own padding does the plugin know that it is zero, and comes last.
    live = len(state.share.columns) if state.share and state.resharded_by == ALIGN_SHARDS else width
    return Matrices(w13, w2, live, _UP_FIRST[kernel], layer.expert_map)
