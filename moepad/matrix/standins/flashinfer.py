"""FlashInfer's TRT-LLM MXFP4 kernels, in plain torch, behind the real ones' argument checks."""

import enum
import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch

from moepad.matrix.oracle import fp4
from moepad.matrix.standins import labels, trtllm_layout
from moepad.matrix.standins.mixture import mix, swiglu, top_k
from moepad.matrix.standins.usage import held_to, provide, replace_everywhere, require, stand_in
from moepad.shared.padding import round_up

_SWIGLU = 3
_RENORMALIZING = (1, 4)


def _check(call: Any) -> None:
    states, output, experts = call.hidden_states, call.output, call.local_num_experts
    hidden, inner = states.shape[1], call.intermediate_size
    require(call.do_finalize, "the stand-in models only do_finalize=True")
    require(getattr(call, "activation_type", _SWIGLU) == _SWIGLU, "the stand-in models only SwiGLU")
    require(states.dtype in (torch.bfloat16, torch.float8_e4m3fn), "hidden_states: bf16 or fp8")
    if states.dtype != torch.bfloat16:
        scales = call.hidden_states_scale
        require(scales is not None and scales.numel() * 32 == states.numel(), "hidden_states_scale")
    require(0 < call.top_k <= call.num_experts, "top_k must be within num_experts")
    require(call.local_expert_offset + experts <= call.num_experts, "too many local experts")
    require(hidden % 128 == 0 and inner % 128 == 0, "sizes must be multiples of 128")
    for name, rows, columns in (("gemm1", 2 * inner, hidden), ("gemm2", hidden, inner)):
        codes, scales = getattr(call, f"{name}_weights"), getattr(call, f"{name}_weights_scale")
        require(codes.dtype == torch.uint8, f"{name}_weights must be fp4 packed in uint8")
        require(codes.shape == (experts, rows, columns // 2), f"{name}_weights: wrong shape")
        require(scales.dtype == torch.float8_e4m3fn, f"{name}_weights_scale must be fp8")
        require(scales.numel() * 16 == codes.numel(), f"{name}_weights_scale: wrong size")
        bias = getattr(call, f"{name}_bias")
        require(bias is None or bias.dtype == torch.float32, f"{name}_bias must be float32")
        require(bias is None or bias.shape == (experts, rows), f"{name}_bias: wrong shape")
    require(output.dtype == torch.bfloat16, "output must be bf16")
    require(len(output) == len(states), "output must have a row for each token")
    require(output.shape[1] <= hidden, "output must be no wider than hidden_states")
    # The launcher takes bare pointers, so a strided tensor would be misread, not refused.
    require(states.is_contiguous() and output.is_contiguous(), "tensors must be contiguous")


def _compute(call: Any, ids: torch.Tensor, weights: torch.Tensor) -> list[torch.Tensor]:
    _check(call)
    states, width = call.hidden_states.float(), call.output.shape[1]
    if call.hidden_states_scale is not None:
        scales = fp4.from_e8m0(call.hidden_states_scale).view(len(states), -1)
        states = states * scales.repeat_interleave(32, 1)

    def project(x: torch.Tensor, name: str, index: int) -> torch.Tensor:
        codes, scales = getattr(call, f"{name}_weights"), getattr(call, f"{name}_weights_scale")
        y = x @ trtllm_layout.dense(codes[index], scales[index]).T
        bias = getattr(call, f"{name}_bias")
        return y if bias is None else y + trtllm_layout.unshuffle_rows(bias[index])

    def expert(index: int, x: torch.Tensor) -> torch.Tensor:
        both = project(x, "gemm1", index)
        given = {
            "alpha": call.gemm1_alpha,
            "beta": call.gemm1_beta,
            "limit": call.gemm1_clamp_limit,
        }
        constants = {name: value[index] for name, value in given.items() if value is not None}
        return project(swiglu(both[:, 1::2], both[:, ::2], **constants), "gemm2", index)[:, :width]

    local_ids = ids - call.local_expert_offset
    call.output.copy_(mix(states, local_ids, weights, call.local_num_experts, expert, width))
    return [call.output]


@stand_in(labels.TRTLLM)
def trtllm_fp4_block_scale_routed_moe(*, topk_ids: Any, **arguments: Any) -> list[torch.Tensor]:
    if isinstance(topk_ids, tuple):
        ids, weights = topk_ids
        require(weights.dtype in (torch.bfloat16, torch.float32), "topk_weights: bf16 or float32")
    else:  # the id in the upper half of each word, the bf16 weight in the lower
        ids, weights = topk_ids >> 16, topk_ids.to(torch.int16).view(torch.bfloat16)
    call = SimpleNamespace(**arguments)
    require(ids.dtype == torch.int32, "topk_ids must be int32")
    require(ids.shape == (len(call.hidden_states), call.top_k), "topk_ids: wrong shape")
    return _compute(call, ids, weights)


@stand_in(labels.TRTLLM)
def trtllm_fp4_block_scale_moe(**arguments: Any) -> list[torch.Tensor]:
    call = SimpleNamespace(**arguments)
    logits = call.routing_logits
    require(logits.dtype in (torch.bfloat16, torch.float32), "routing_logits: bf16 or float32")
    require(logits.shape == (len(call.hidden_states), call.num_experts), "routing_logits: shape")
    require(call.routing_method_type in _RENORMALIZING, "the stand-in models only Renormalize")
    weights, ids = top_k(logits, call.top_k, renormalize=True)
    return _compute(call, ids, weights)


@stand_in(labels.MXFP8_QUANTISER)
def mxfp8_quantize(
    states: torch.Tensor, is_sf_swizzled_layout: bool = True, alignment: int = 32, **_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    require(not is_sf_swizzled_layout, "the stand-in models only linear scales")
    missing = round_up(states.shape[1], alignment) - states.shape[1]
    groups = torch.nn.functional.pad(states.float(), (0, missing)).unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(min=-126)
    quantised = (groups / exponents.exp2()).flatten(1).to(torch.float8_e4m3fn)
    return quantised, (exponents + 127).to(torch.uint8).flatten()


def _provide_pure_python_parts() -> None:
    """For machines without FlashInfer, such as vLLM's ROCm image."""
    kinds = "Gelu Relu Silu Swiglu Geglu SwigluBias Relu2"
    provide(
        "flashinfer.fused_moe.core",
        ActivationType=enum.IntEnum("ActivationType", kinds, start=0),
        get_w2_permute_indices_with_cache=trtllm_layout.row_order,
        _maybe_get_cached_w3_w1_permute_indices=trtllm_layout.gated_row_order,
    )
    provide("flashinfer.fp4_quantization")


def install() -> None:
    from vllm.utils import flashinfer as vllm_flashinfer

    if find_spec("flashinfer") is None:
        _provide_pure_python_parts()
    import_module("flashinfer.fp4_quantization")
    interleave = trtllm_layout.block_scale_interleave
    for module, name, replacement in (
        ("flashinfer", "trtllm_fp4_block_scale_routed_moe", trtllm_fp4_block_scale_routed_moe),
        ("flashinfer", "trtllm_fp4_block_scale_moe", trtllm_fp4_block_scale_moe),
        ("flashinfer", "mxfp8_quantize", mxfp8_quantize),
        ("flashinfer", "nvfp4_block_scale_interleave", interleave),
        ("flashinfer.fp4_quantization", "nvfp4_block_scale_interleave", interleave),
    ):
        owner = sys.modules[module]
        setattr(owner, name, held_to(getattr(owner, name, None), replacement))
    for name in ("", "_trtllm_fused_moe", "_cutlass_fused_moe"):
        if check := getattr(vllm_flashinfer, f"has_flashinfer{name}", None):
            replace_everywhere(check, lambda: True)
