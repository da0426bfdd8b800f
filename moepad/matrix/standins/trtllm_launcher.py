"""The compiled launcher of FlashInfer's TRT-LLM MXFP4 kernel, in plain torch.

It checks only what the C++ checks or takes for granted. The rest is for FlashInfer's Python.
"""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from moepad.harness.oracle import fp4
from moepad.matrix.standins import labels, trtllm_layout
from moepad.matrix.standins.mixture import mix, swiglu, top_k
from moepad.matrix.standins.usage import require, stand_in

FROM_LOGITS, PACKED, UNPACKED = range(3)
SWIGLU = 3
_RENORMALIZING = (1, 4)
_DECLARATION = re.compile(r"^\S+ trtllm_fp4_block_scale_moe\((.*?)\)\s*\{", re.M | re.S)


def parameter_names(source: Path) -> list[str]:
    """FlashInfer passes everything by position, in an order that changes between its releases."""
    declared = _DECLARATION.search(source.read_text())
    if not declared:
        raise LookupError(f"{source} does not declare trtllm_fp4_block_scale_moe")
    return re.findall(r"(\w+)\s*(?:,|$)", declared[1])


def _check(call: Any) -> None:
    states, experts = call.hidden_states, call.local_num_experts
    hidden, inner = states.shape[1], call.intermediate_size
    require(call.do_finalize, "the stand-in models only do_finalize=True")
    require(call.act_type == SWIGLU, "the stand-in models only SwiGLU")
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
    # The launcher takes bare pointers, so a strided tensor would be misread, not refused.
    require(states.is_contiguous() and call.output.is_contiguous(), "tensors must be contiguous")


def _route(call: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's weights and experts."""
    tokens, floats = len(call.hidden_states), (torch.bfloat16, torch.float32)
    if call.routing_input_mode == FROM_LOGITS:
        logits = call.routing_logits
        require(logits.dtype in floats, "routing_logits: bf16 or float32")
        require(logits.shape == (tokens, call.num_experts), "routing_logits: wrong shape")
        require(call.routing_method_type in _RENORMALIZING, "the stand-in models only Renormalize")
        return top_k(logits, call.top_k, renormalize=True)
    ids = call.topk_ids
    require(ids.shape == (tokens, call.top_k), "topk_ids: wrong shape")
    if call.routing_input_mode == PACKED:  # the id in a word's upper half, the weight in its lower
        return ids.to(torch.int16).view(torch.bfloat16), ids >> 16
    require(call.topk_weights.dtype in floats, "topk_weights: bf16 or float32")
    return call.topk_weights, ids


@stand_in(labels.TRTLLM)
def launch(**arguments: Any) -> list[torch.Tensor]:
    call = SimpleNamespace(**arguments)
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

    weights, ids = _route(call)
    local_ids = ids - call.local_expert_offset
    call.output.copy_(mix(states, local_ids, weights, call.local_num_experts, expert, width))
    return [call.output]
