"""A model of AITER's two-stage fused MoE, fault included.

Stage 1 writes its activations to uninitialised scratch, and stage 2 reads them back. Which columns
each touches is in `aiter_kernels`. That is a reading of AITER's source, not a measurement: it
proves what vLLM passes and the algebra, not what an MI355X does.
"""

import enum
import functools
import sys
from types import SimpleNamespace
from typing import Any

import torch

from moepad.harness import compat
from moepad.harness.aiter_tuning import FP4, FP8
from moepad.matrix.standins import aiter_kernels, aiter_layout, labels, ops
from moepad.matrix.standins.aiter_kernels import ActivationType
from moepad.matrix.standins.mixture import mix, swiglu
from moepad.matrix.standins.usage import provide, require, stand_in
from moepad.shared.padding import round_down

HIDDEN_TILE = 128
_ASKED = {None: "", torch.float4_e2m1fn_x2: FP4, torch.float8_e4m3fn: FP8}
"""By `quant_dtype_a`, which outranks AITER's own choice of the activations' format."""

behaviour = SimpleNamespace(mended=False, gate_mode=True)


class QuantType(enum.IntEnum):
    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5


class GateMode(str, enum.Enum):
    SEPARATED = "separated"
    INTERLEAVE = "interleave"


def _activate(call: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    if call.activation == ActivationType.Situv2:
        soft_gate = call.beta * torch.tanh(gate / call.beta) * torch.sigmoid(gate)
        result: torch.Tensor = soft_gate * call.linear_beta * torch.tanh(up / call.linear_beta)
        return result
    if call.activation == ActivationType.Swiglu:
        return swiglu(gate, up, 1.702, 1.0, gate.new_full((), call.swiglu_limit or 7.0))
    return swiglu(gate, up, limit=gate.new_full((), call.swiglu_limit or torch.inf))


def _check(call: Any, hidden: int, inner: int) -> None:
    mxfp4 = call.quant_type == QuantType.per_1x32
    plain = call.quant_type == QuantType.No
    require(
        mxfp4 or plain or call.quant_type == QuantType.per_Tensor, "not modelled: this quant_type"
    )
    # The tiles of the CK kernels. On gfx950 their second FP8 stage has none of 64.
    tiled = mxfp4 or inner % 128 == 0 or inner in ((64, 192) if plain else (64,))
    require(tiled, "device_gemm with the specified compilation parameters does not support this")
    require(call.activation != ActivationType.Gelu, "not modelled: GELU")
    require(not call.doweight_stage1, "not modelled: doweight_stage1")
    require(call.w1.shape[1] == 2 * inner, f"Invalid MoE weight: {call.w1.shape} {call.w2.shape}")
    require(call.hidden_states.shape[1] == hidden, "hidden_states must be as wide as w2 is high")
    require(call.dtype in (None, torch.float16, torch.bfloat16), "unsupported out dtype")
    require(not mxfp4 or call.w1.dtype == torch.float4_e2m1fn_x2, "w1 must be fp4x2")
    require(
        plain or (call.w1_scale is not None and call.w2_scale is not None), "scales are required"
    )
    require(call.topk_ids.dtype == torch.int32, "topk_ids must be int32")
    require(call.topk_weight.dtype == torch.float32, "topk_weight must be float32")
    require(0 <= call.intermediate_pad <= inner and 0 <= call.hidden_pad < hidden, "pad too large")
    for bias in (call.bias1, call.bias2):
        require(bias is None or bias.dtype == torch.float32, "bias must be float32")
        require(bias is None or call.activation != ActivationType.Situv2, "SITU takes no bias")


def _choose(call: Any, inner: int, interleaved: bool) -> tuple[str, str]:
    """Both stages' kernels, which also go to the list that AITER fills for a caller who set one."""
    kernels = aiter_kernels.CK
    if call.quant_type == QuantType.per_1x32:
        (tokens, top_k), (experts, hidden, _) = call.topk_ids.shape, call.w2.shape
        problem = aiter_kernels.Problem(
            tokens, hidden, inner, experts, top_k, call.activation, interleaved
        )
        kernels = aiter_kernels.choose(problem, _ASKED[call.quant_dtype_a])
    if (launches := sys.modules["aiter.fused_moe"].kernel_bench_callable) is not None:
        for stage, name in zip(("stage1", "stage2"), kernels, strict=True):
            launches.append((stage, functools.partial(_replay, kernelName=name)))
    return kernels


def _replay(kernelName: str) -> None:
    raise ValueError(f"not modelled: {kernelName} on its own")


def _run(call: Any) -> torch.Tensor:
    experts, hidden, packed = call.w2.shape
    inner = packed * (hidden // call.w1.shape[2])
    _check(call, hidden, inner)
    interleaved = GateMode(call.gate_mode) is GateMode.INTERLEAVE
    if not behaviour.gate_mode:
        interleaved = call.activation == ActivationType.Swiglu
    first, second = _choose(call, inner, interleaved)
    heeds_1 = aiter_kernels.heeds_pads(first, call.bias1 is not None)
    heeds_2 = aiter_kernels.heeds_pads(second, call.bias2 is not None)
    computed, written = aiter_kernels.stage_1_columns(first, inner, call.intermediate_pad * heeds_1)
    read = aiter_kernels.stage_2_columns(inner, call.intermediate_pad * heeds_2)
    taken, used = (
        hidden - round_down(call.hidden_pad * heeds, HIDDEN_TILE) for heeds in (heeds_1, heeds_2)
    )
    scratch = (torch.zeros if behaviour.mended else torch.empty)(
        (len(call.hidden_states), inner), dtype=torch.float32, device=call.hidden_states.device
    )

    def expert(index: int, x: torch.Tensor) -> torch.Tensor:
        """Skipped columns are zeroed, not cut off, so that every pad gives sums in one order."""
        w1 = aiter_layout.dense(call.w1, call.w1_scale, index, interleaved)
        w2 = aiter_layout.dense(call.w2, call.w2_scale, index, False)[:used]
        both = (x[:, :taken] @ w1[:, :taken].T).view(len(x), 2, inner)
        both[:, :, computed:] = 0
        if call.bias1 is not None:
            both += call.bias1[index].view(2, inner)
        rows = scratch[: len(x)]
        rows[:, :written] = _activate(call, both[:, 0], both[:, 1])[:, :written]
        if read < inner:
            rows[:, read:] = 0
            w2 = torch.nn.functional.pad(w2[:, :read], (0, inner - read))
        y = rows @ w2.T
        return y if call.bias2 is None else y + call.bias2[index, :used]

    ids = call.topk_ids
    if call.expert_mask is not None:
        ids = (call.expert_mask.cumsum(0) * call.expert_mask - 1)[ids.long()]
    total = mix(call.hidden_states.float(), ids, call.topk_weight, experts, expert, used)
    padded = torch.nn.functional.pad(total, (0, hidden - used))
    return padded.to(call.dtype or call.hidden_states.dtype)


@stand_in(labels.AITER)
def fused_moe(
    hidden_states: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, topk_weight: torch.Tensor,
    topk_ids: torch.Tensor, expert_mask: Any = None, activation: int = ActivationType.Silu,
    quant_type: int = QuantType.No, doweight_stage1: bool = False, w1_scale: Any = None,
    w2_scale: Any = None, a1_scale: Any = None, a2_scale: Any = None, *,
    num_local_tokens: Any = None, moe_sorting_dispatch_policy: int = 0, dtype: Any = None,
    hidden_pad: int = 0, intermediate_pad: int = 0, bias1: Any = None, bias2: Any = None,
    swiglu_limit: Any = None, beta: Any = None, linear_beta: Any = None,
    gate_mode: str = GateMode.SEPARATED.value, quant_dtype_a: Any = None,
) -> torch.Tensor:  # fmt: skip
    return _run(SimpleNamespace(**locals()))


def _topk_softmax(
    weights: Any, ids: Any, _: Any, logits: Any, renormalize: bool, *unused: Any
) -> None:
    ops.topk_softmax(weights, ids, None, logits, renormalize)


def _topk_gating(weights: Any, ids: Any, logits: Any, *, need_renorm: bool, **options: Any) -> None:
    require(options["score_func"] == "softmax", "not modelled: this score_func")
    ops.topk_softmax(weights, ids, None, logits, need_renorm)


def _import_rocm_platform() -> None:
    """vLLM's module asks for the chip's name as it is imported."""
    from unittest import mock

    chip = SimpleNamespace(gcnArchName="gfx950")
    # Hidden, since on an AMD machine amdsmi would name the real chip.
    with mock.patch("torch.cuda.get_device_properties", return_value=chip):
        provide("amdsmi")
        import vllm.platforms.rocm  # noqa: F401


def install(mended: bool) -> None:
    from vllm import _aiter_ops

    behaviour.mended, behaviour.gate_mode = mended, compat.expects_gate_mode()
    provide("aiter", ActivationType=ActivationType, QuantType=QuantType, topk_softmax=_topk_softmax)
    provide("aiter.ops.topk", topk_gating=_topk_gating)
    provide("aiter.dtypes", fp4x2=torch.float4_e2m1fn_x2)
    provide("aiter.fused_moe", fused_moe=fused_moe, kernel_bench_callable=None)
    provide("aiter.ops.flydsl.moe_common", GateMode=GateMode)
    shuffles = {name: f for name, f in vars(aiter_layout).items() if name.startswith("shuffle")}
    provide("aiter.ops.shuffle", **shuffles)
    provide("aiter.utility.fp4_utils", e8m0_shuffle=aiter_layout.shuffle_scale)
    _import_rocm_platform()
    _aiter_ops.IS_AITER_FOUND = True
    _aiter_ops.rocm_aiter_ops.refresh_env_variables()
    _aiter_ops.rocm_aiter_ops.register_ops_once()
