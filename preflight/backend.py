"""The backend that vLLM would choose."""

from dataclasses import replace
from math import gcd
from typing import NamedTuple

from moepad.preflight.deployment import Deployment
from moepad.preflight.errors import NoBackendError
from moepad.preflight.kernels import KERNELS, TRTLLM_BF16_LORA, TRTLLM_MXFP4_LORA
from moepad.preflight.priorities import candidates
from moepad.preflight.quant import FP8_BLOCK

FINEST_BLOCK = 32


class Backend(NamedTuple):
    name: str
    """The member of vLLM's enum for the scheme."""
    kind: str
    """See `Kernel.kind`."""


def choose_backend(d: Deployment) -> Backend:
    if d.all2all == "mori" and not (d.aiter_moe and d.model.gated):
        raise NoBackendError("the MoRI all2all backends need AITER's MoE kernels")
    if chosen := _without_oracle(d):
        return chosen
    scheme = d.quant.scheme
    format = "fp8-refined" if refines_blocks(d) else d.quant.format
    format = "mxfp4" if scheme == "mxfp4" else format
    objections: dict[str, str] = {}
    for name in candidates(d):
        kernels = KERNELS[scheme][name]
        if d.serve.lora and d.serve.moe_backend != "auto" and name.endswith("TRTLLM_MXFP4_BF16"):
            kernels = (*kernels, TRTLLM_MXFP4_LORA)
        for kernel in kernels:
            objection = kernel.objection(d, format)
            if objection is None:
                # Until 0.33 Quark takes a backend's first kernel, whichever one was accepted.
                first = d.quant.method == "quark" and scheme == "mxfp4" and d.release <= 32
                first = first and d.mxfp4_oracle == "gpt-oss"
                return Backend(name, (kernels[0] if first else kernel).kind)
            if objection != d.gpu.name:
                objections[name] = objection
    raise NoBackendError(_explain(d, objections))


def _without_oracle(d: Deployment) -> Backend | None:
    """The cases in which vLLM ignores --moe-backend and its own priorities."""
    if d.quant.scheme == "bf16" and d.serve.lora:
        unasked = replace(d, serve=d.serve._replace(moe_backend="auto"))
        if TRTLLM_BF16_LORA.objection(unasked, "bf16") is None:
            return Backend("FLASHINFER_TRTLLM", "modular")
        triton = KERNELS["bf16"]["TRITON"][0].objection(d, "bf16")
        if d.release >= 34 and (triton or d.all2all == "deepep_v2"):
            raise NoBackendError("LoRA does not work with this all2all backend")
        return Backend("TRITON", "modular")
    if d.quant.scheme != "mxfp4":
        return None
    if d.mxfp4_oracle == "fixed":
        return Backend("CUTLASS_MXFP4_MXFP4" if d.gpu.chip == "sm100" else "MARLIN", "modular")
    situ = d.mxfp4_oracle == "deepseek" and d.model.activation == "situ"
    if situ and d.aiter_moe and d.gpu.chip == "gfx950" and (d.release == 27 or d.release >= 32):
        return Backend("AITER_MXFP4_BF16", "aiter")
    return None


def _explain(d: Deployment, objections: dict[str, str]) -> str:
    asked = d.serve.moe_backend
    subject = "no backend runs" if asked == "auto" else f"--moe-backend {asked} cannot run"
    reasons = [f"{name} does not support {what}" for name, what in objections.items()]
    if asked.startswith("aiter") and d.gpu.rocm and not d.aiter_moe:
        reasons = ["VLLM_ROCM_USE_AITER or VLLM_ROCM_USE_AITER_MOE turns AITER off"]
    if not d.gpu.rocm and candidates(d) == ["AITER"] and asked == "auto":
        reasons = ["VLLM_ROCM_USE_AITER=1 makes vLLM insist on AITER, even on NVIDIA"]
    because = ": " + "; ".join(reasons[:3]) if reasons else ""
    return f"{subject} these {d.quant.format} experts on {d.gpu.name}{because}"


def _cuts_fp8_block(d: Deployment) -> bool:
    """Only vLLM's own FP8 reader has ways round a shard that is no whole number of blocks."""
    return d.quant == ("fp8-block", "fp8") and d.shard % FP8_BLOCK != 0


def _can_refine(d: Deployment) -> bool:
    return d.release >= 29 and gcd(FP8_BLOCK, d.shard, d.model.hidden) >= FINEST_BLOCK


def keeps_whole_blocks(d: Deployment) -> bool:
    """Whether ranks get whole FP8 blocks and padding: from 0.31, for a backend asked by name."""
    asked = d.serve.moe_backend
    if not _cuts_fp8_block(d) or d.release < 31 or asked == "auto" or d.layout.shards == 1:
        return False
    if asked == "triton" and _can_refine(d):
        return False
    aligned = d.built_intermediate % FP8_BLOCK == 0 and d.model.hidden % FP8_BLOCK == 0
    if not aligned or d.serve.lora or d.model.family.bias:
        raise NoBackendError(
            f"--moe-backend {asked} needs FP8 shards in whole blocks of {FP8_BLOCK}, which vLLM "
            "makes only from sizes that are multiples of it, without LoRA or bias"
        )
    return True


def refines_blocks(d: Deployment) -> bool:
    """Whether vLLM repeats each FP8 scale over smaller blocks, which only Triton can run."""
    return _cuts_fp8_block(d) and _can_refine(d) and not keeps_whole_blocks(d)
