"""The backend that vLLM would choose."""

from dataclasses import replace
from math import gcd

from moepad.preflight.errors import NoBackendError
from moepad.preflight.inputs.quant import FP8_BLOCK, Quant
from moepad.preflight.names import (
    Activation,
    All2All,
    Backend,
    CallStyle,
    Chip,
    Format,
    Method,
    Oracle,
    Request,
    Storage,
)
from moepad.preflight.rules import integers, mega_moe
from moepad.preflight.rules.deployment import Choice, Deployment
from moepad.preflight.rules.kernels import BLACKWELL, KERNELS, TRTLLM_BF16_LORA, TRTLLM_MXFP4_LORA
from moepad.preflight.rules.priorities import AITER_REQUESTS, candidates
from moepad.shared.kernels import BY_BACKEND
from moepad.shared.plan import refined_blocks_overrun

FINEST_BLOCK = 32
NOT_ON_ROCM = ("nvfp4_per_token", "int8_per_channel_weight_only")
_CHANNELS_AT_LOAD = Quant(Format.FP8_CHANNEL, Method.AT_LOAD)
_ONE_SCALE = (Backend.MARLIN, Backend.FLASHINFER_CUTLASS, Backend.FLASHINFER_TRTLLM)


def choose_backend(d: Deployment) -> Choice:
    if d.serve.moe_backend == Request.DEEP_GEMM_MEGA_MOE:
        return mega_moe.choose(d)
    if d.all2all is All2All.MORI and not (d.aiter_moe and d.model.gated):
        raise NoBackendError("the MoRI all2all backends need AITER's MoE kernels")
    if d.gpu.rocm and d.serve.quantization in NOT_ON_ROCM:
        raise NoBackendError(f"vLLM does not take --quantization {d.serve.quantization} on ROCm")
    if d.quant == Quant(Format.NVFP4, Method.AT_LOAD) and d.gpu.chip is not Chip.SM100:
        raise NoBackendError("quantising to NVFP4 at load needs a B200 or its kin")
    if chosen := _without_oracle(d):
        return chosen
    if d.quant.storage is Storage.INTEGERS:
        return Choice(integers.choose(d), CallStyle.MODULAR)
    storage = d.quant.storage
    format = Format.FP8_REFINED if refines_blocks(d) else d.quant.format
    format = Format.MXFP4 if storage is Storage.MXFP4 else format
    objections: dict[Backend, str] = {}
    for name in candidates(d):
        kernels = KERNELS[storage][name]
        if (
            d.serve.lora
            and d.serve.moe_backend != Request.AUTO
            and name is Backend.FLASHINFER_TRTLLM_MXFP4_BF16
        ):
            kernels = (*kernels, TRTLLM_MXFP4_LORA)
        for kernel in kernels:
            objection = kernel.objection(d, format) or _lacks_bias(d, name)
            if objection is None and d.quant == _CHANNELS_AT_LOAD and name in _ONE_SCALE:
                raise NoBackendError(f"vLLM picks {name}, which cannot quantise each row at load")
            if objection is None:
                # Until 0.33 Quark takes a backend's first kernel, whichever one was accepted.
                first = (
                    d.quant.method is Method.QUARK and storage is Storage.MXFP4 and d.release <= 32
                )
                first = first and d.mxfp4_oracle is Oracle.GPT_OSS
                return Choice(name, (kernels[0] if first else kernel).kind)
            if objection != d.gpu.name:
                objections[name] = objection
    raise NoBackendError(_explain(d, objections))


def _lacks_bias(d: Deployment, name: Backend) -> str | None:
    """Whether vLLM passes over the kernel because it takes no biases, as it does from 0.36."""
    if d.release < 36 or not d.model.family.bias:
        return None
    emulates = name is Backend.EMULATION and d.quant.storage is Storage.NVFP4
    return "biases" if emulates or d.quant.encoding.kind in BY_BACKEND[name].drops_bias else None


def _without_oracle(d: Deployment) -> Choice | None:
    """The cases in which vLLM ignores --moe-backend and its own priorities."""
    if d.quant.storage is Storage.BF16 and d.serve.lora:
        unasked = replace(d, serve=d.serve._replace(moe_backend=Request.AUTO))
        if TRTLLM_BF16_LORA.objection(unasked, Format.BF16) is None:
            return Choice(Backend.FLASHINFER_TRTLLM, CallStyle.MODULAR)
        triton = KERNELS[Storage.BF16][Backend.TRITON][0].objection(d, Format.BF16)
        if d.release >= 34 and (triton or d.all2all is All2All.DEEPEP_V2):
            raise NoBackendError("LoRA does not work with this all2all backend")
        return Choice(Backend.TRITON, CallStyle.MODULAR)
    if d.quant.storage is not Storage.MXFP4:
        return None
    if d.mxfp4_oracle is Oracle.FIXED and d.serve.moe_backend != Request.B12X:
        return Choice(
            Backend.CUTLASS_MXFP4_MXFP4 if d.gpu.chip in BLACKWELL else Backend.MARLIN,
            CallStyle.MODULAR,
        )
    situ = d.mxfp4_oracle is Oracle.DEEPSEEK and d.model.activation is Activation.SITU
    if situ and d.aiter_moe and d.gpu.chip is Chip.GFX950 and (d.release == 27 or d.release >= 32):
        return Choice(Backend.AITER_MXFP4_BF16, CallStyle.AITER)
    return None


def _explain(d: Deployment, objections: dict[Backend, str]) -> str:
    asked = d.serve.moe_backend
    subject = "no backend runs" if asked == Request.AUTO else f"--moe-backend {asked} cannot run"
    reasons = [f"{name} does not support {what}" for name, what in objections.items()]
    if asked in AITER_REQUESTS and d.gpu.rocm and not d.aiter_moe:
        reasons = ["VLLM_ROCM_USE_AITER or VLLM_ROCM_USE_AITER_MOE turns AITER off"]
    if not d.gpu.rocm and candidates(d) == [Backend.AITER] and asked == Request.AUTO:
        reasons = ["VLLM_ROCM_USE_AITER=1 makes vLLM insist on AITER, even on NVIDIA"]
    because = ": " + "; ".join(reasons[:3]) if reasons else ""
    return f"{subject} these {d.quant.format} experts on {d.gpu.name}{because}"


def _cuts_fp8_block(d: Deployment) -> bool:
    """Only vLLM's own FP8 reader has ways round a shard that is no whole number of blocks."""
    readers = (Method.FP8, Method.MODELOPT)  # which hands its blocks to that one
    return (
        d.quant in (Quant(Format.FP8_BLOCK, each) for each in readers) and d.shard % FP8_BLOCK != 0
    )


def _can_refine(d: Deployment) -> bool:
    return d.release >= 29 and gcd(FP8_BLOCK, d.shard, d.hidden) >= FINEST_BLOCK


def keeps_whole_blocks(d: Deployment) -> bool:
    """Whether ranks get whole FP8 blocks and padding: from 0.31, for a backend asked by name."""
    asked = d.serve.moe_backend
    if not _cuts_fp8_block(d) or d.release < 31 or asked == Request.AUTO or d.layout.shards == 1:
        return False
    if asked == Request.TRITON and _can_refine(d):
        return False
    aligned = d.built_intermediate % FP8_BLOCK == 0 and d.hidden % FP8_BLOCK == 0
    if not aligned or d.serve.lora or d.model.family.bias:
        raise NoBackendError(
            f"--moe-backend {asked} needs FP8 shards in whole blocks of {FP8_BLOCK}, which vLLM "
            "makes only from sizes that are multiples of it, without LoRA or bias"
        )
    return True


def overruns_refined_blocks(d: Deployment) -> bool:
    fine = gcd(FP8_BLOCK, d.shard, d.hidden)
    sizes = (d.hidden, d.built_intermediate, d.layout.shards)
    return refines_blocks(d) and refined_blocks_overrun(*sizes, fine, FP8_BLOCK // fine)


def refines_blocks(d: Deployment) -> bool:
    """Whether vLLM repeats each FP8 scale over smaller blocks, which only Triton can run."""
    return _cuts_fp8_block(d) and _can_refine(d) and not keeps_whole_blocks(d)
