"""Where the rules end: what cannot be judged, and what was assumed in order to judge the rest."""

import re
from collections.abc import Iterator

from moepad.preflight.inputs.families import UNKNOWN
from moepad.preflight.inputs.quant import Quant
from moepad.preflight.names import Backend, Chip, Format, Method, Oracle, Request, Storage
from moepad.preflight.releases import KNOWN
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.kernels import KERNELS
from moepad.preflight.rules.priorities import REQUESTS
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError

MODELLED_BACKENDS = sorted(request.value for request in Request)
OTHER_BACKENDS = re.compile(r".*(mega|moe_ep).*|aiter_triton_\w+|flydsl|hpc|rdna3\w*")
# Each changes the backend in a way that is not modelled, from this release on.
OTHER_VARIABLES = {
    "VLLM_BATCH_INVARIANT": 24,
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY": 24,
    "VLLM_USE_FLASHINFER_MOE_INT4": 24,
    "VLLM_FP8_MOE_REQUANT": 34,
    "VLLM_STRICT_QUANT_SCHEME": 35,
}
RETIRED_VARIABLES = re.compile(
    r"VLLM_(USE_FLASHINFER_MOE_(FP|MX)\w+|FLASHINFER_MOE_BACKEND|MXFP4_USE_MARLIN|ALL2ALL_BACKEND)"
)
AT_LOAD_SINCE = {Storage.NVFP4: 26, Storage.MXFP4: 28}
# The values of --quantization that only repeat what a checkpoint of each method says.
REPEATS = {
    Method.NATIVE: "mxfp4 gpt_oss_mxfp4 compressed-tensors",
    Method.FP8: "fp8 deepseek_v4_fp8",
    Method.QUARK: "quark",
    Method.COMPRESSED_TENSORS: "compressed-tensors",
    Method.MODELOPT: "modelopt modelopt_fp4 modelopt_mixed modelopt_mxfp8",
    Method.GPTQ: "gptq gptq_marlin auto_gptq moe_wna16 auto-round inc",
    Method.AWQ: "awq awq_marlin auto_awq moe_wna16 auto-round inc",
}


def check_backend_name(name: str) -> None:
    if name not in MODELLED_BACKENDS and not OTHER_BACKENDS.fullmatch(name):
        raise BadInputError(
            f"--moe-backend '{plain(name)}' is not one of {', '.join(MODELLED_BACKENDS)}"
        )


def _why_only_in_part(d: Deployment) -> str | None:
    """Integers and MXFP8 are modelled only as far as the hunt and the sweep reach."""
    storage, asked = d.quant.storage, d.serve.moe_backend
    if storage not in (Storage.INTEGERS, Storage.MXFP8, Storage.W8A8) or d.quant.fp8_inputs:
        return None
    if d.layout.ep > 1 and d.serve.all2all_backend not in ("auto", "allgather_reducescatter"):
        return f"{d.quant.format} experts are modelled only with the all-gather all2all backend"
    if d.quant.auto_round and d.gpu.rocm:
        return "auto-round is not modelled on AMD, where older releases refuse it"
    if d.model.family.bias:
        return f"{d.model.family.name} is not modelled with {d.quant.format} experts"
    if asked not in (Request.AUTO, *REQUESTS[storage]):
        return f"--moe-backend {asked} is not modelled for {d.quant.format} experts"
    unusual = d.quant.format is Format.INT8 or (storage is Storage.INTEGERS and not d.quant.group)
    unusual = unusual and d.quant.method is Method.COMPRESSED_TENSORS and d.release < 30
    if unusual or (storage is Storage.MXFP8 and d.release == 24):
        return f"these {d.quant.format} experts are not modelled on this vLLM"
    if storage is Storage.MXFP8 and d.gpu.rocm and d.release < 27:
        return "MXFP8 experts on AMD are modelled from vLLM 0.27"
    if storage is Storage.MXFP8 and asked == Request.TRITON and d.release < 27:
        return "this vLLM takes --moe-backend triton for MXFP8 without asking whether the GPU can"
    on_aiter = storage is Storage.MXFP8 and d.aiter and d.release >= 35
    if on_aiter and KERNELS[storage][Backend.AITER_MXFP8][0].objection(d, Format.MXFP8):
        return "whether AITER's Triton kernel takes these MXFP8 experts is not modelled"
    return None


def why_not_modelled(d: Deployment) -> str | None:
    serve = d.serve
    if serve.moe_backend not in MODELLED_BACKENDS:
        return f"--moe-backend {plain(serve.moe_backend)} is not modelled"
    if d.layout.ep > d.model.experts + serve.redundant_experts:
        ranks = f"{d.layout.ep} EP ranks, and a rank without one is not modelled"
        return f"{d.model.experts} experts are too few for {ranks}"
    fixed = d.quant.storage is Storage.MXFP4 and d.mxfp4_oracle is Oracle.FIXED
    if d.has(
        Request(serve.moe_backend),
        (Request.HUMMING.through(24), *([Request.DEEP_GEMM.since(34)] if fixed else [])),
    ):
        return f"--moe-backend {serve.moe_backend} is not modelled for these experts and this vLLM"
    if reason := _why_only_in_part(d):
        return reason
    if d.quant.storage is Storage.MXFP6 and (d.release < 36 or d.model.family.bias):
        return "MXFP6 experts are modelled from vLLM 0.36, and without biases"
    halves = d.quant.storage in (Storage.INTEGERS, Storage.BF16, Storage.FP8)
    if serve.dtype not in ("auto", "bfloat16", *(["float16", "half"] if halves else [])):
        return f"--dtype {plain(serve.dtype)} is not modelled for {d.quant.format} experts"
    if d.quant == Quant(Format.FP8_BLOCK, Method.MODELOPT) and d.release < 30:
        return "vLLM has ModelOpt's block-FP8 experts only from 0.30"
    ampere = d.gpu.chip is Chip.SM80
    if ampere and d.quant == Quant(Format.FP8_STATIC, Method.MODELOPT) and d.release < 27:
        return "vLLM takes ModelOpt's FP8 on Ampere only from 0.27"
    if d.quant.method is Method.AT_LOAD:
        if d.release < (since := AT_LOAD_SINCE.get(d.quant.storage, 0)):
            return f"vLLM quantises to {d.quant.storage.upper()} at load only from {KNOWN[since]}"
        return _why_other_variables(d)
    repeats = "" if d.model.quants[0].storage is Storage.BF16 else REPEATS[d.model.quants[0].method]
    if serve.quantization not in ("", "none", *repeats.split()):
        return f"--quantization {plain(serve.quantization)} is not modelled for this checkpoint"
    if serve.quantization_config.get("moe") or serve.quantization_config.get("targets"):
        mxfp8 = serve.quantization_config.get("moe") == {"activation": "mxfp8"}
        if not (mxfp8 and d.quant.format is Format.MXFP4 and d.mxfp4_oracle is Oracle.GPT_OSS):
            return "this --quantization-config is not modelled"
    return _why_other_variables(d)


def _why_other_variables(d: Deployment) -> str | None:
    for name, since in OTHER_VARIABLES.items():
        if d.release >= since and d.serve.env.get(name, "").lower() not in ("", "0", "false"):
            return f"the choice of backend under {name} is not modelled"
    return None


def why_incomplete(d: Deployment) -> str | None:
    """Why the common layer's sizes can be given, but no verdict."""
    family = d.model.family
    if d.release < family.since:
        return f"vLLM has {family.name} only from {KNOWN[family.since]}, and a backport may differ"
    return None


def open_questions(d: Deployment) -> Iterator[str]:
    """What the rules had to assume, so that their verdict is not established."""
    model = d.model
    if model.family is UNKNOWN:
        yield (
            f"the model type '{model.model_type}' is not known: assumed vLLM's common layer and "
            f"loader, {model.activation} experts without bias and {model.routing} routing"
        )


def remarks(d: Deployment, backend: Backend | None) -> Iterator[str]:
    """How the input was read, where an operator may have meant something else."""
    if d.gpu.rocm and d.serve.switch("VLLM_ROCM_USE_AITER") is None:
        yield "VLLM_ROCM_USE_AITER is unset here, so AITER is off: set it as the server has it"
    if d.quant.storage is Storage.MXFP4 and not d.has_quark:
        yield "assumed that amd-quark is not installed; with it, vLLM may emulate MXFP4 instead"
    if backend is Backend.HUMMING:
        yield "Humming pads each matrix again inside its library, which the figures leave out"
    if backend and "B12X" in backend:
        yield "the rules for B12x come from its source alone: none of its kernels has been run"
    for name in filter(RETIRED_VARIABLES.fullmatch, d.serve.env):
        yield f"{plain(name)} is set, but no vLLM from {min(KNOWN.values())} on reads it"
