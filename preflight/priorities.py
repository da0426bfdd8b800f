"""The backends that vLLM tries for each scheme, best first."""

from moepad.preflight.deployment import Deployment
from moepad.preflight.releases import listed

# What each value of --moe-backend stands for, in the notation of `releases.listed`.
REQUESTS = {
    "mxfp4": {
        "deep_gemm": "DEEPGEMM_MXFP4",
        "flashinfer_trtllm": "FLASHINFER_TRTLLM_MXFP4_BF16 FLASHINFER_TRTLLM_MXFP4_MXFP8",
        "flashinfer_cutlass": "FLASHINFER_CUTLASS_MXFP4_BF16 FLASHINFER_CUTLASS_MXFP4_MXFP8",
        "triton": "TRITON",
        "triton_unfused": "TRITON_UNFUSED",
        "marlin": "MARLIN BATCHED_MARLIN",
        "humming": "HUMMING",
        "aiter": "AITER_MXFP4_BF16 AITER_TRITON_MXFP4_BF16@30 AITER_MXFP4_FP8 AITER_MXFP4_MXFP4",
        "aiter_triton_mxfp4_bf16": "AITER_TRITON_MXFP4_BF16@30",
        "emulation": "EMULATION",
    },
    "nvfp4": {
        "cutlass": "VLLM_CUTLASS",
        "flashinfer_trtllm": "FLASHINFER_TRTLLM",
        "flashinfer_cutlass": "FLASHINFER_CUTLASS",
        "flashinfer_cutedsl": "FLASHINFER_CUTEDSL FLASHINFER_CUTEDSL_BATCHED",
        "marlin": "MARLIN",
        "humming": "HUMMING@25",
        "emulation": "EMULATION",
    },
    "fp8": {
        "triton": "TRITON BATCHED_TRITON",
        "deep_gemm": "DEEPGEMM BATCHED_DEEPGEMM",
        "cutlass": "VLLM_CUTLASS BATCHED_VLLM_CUTLASS",
        "flashinfer_trtllm": "FLASHINFER_TRTLLM",
        "flashinfer_cutlass": "FLASHINFER_CUTLASS",
        "marlin": "MARLIN",
        "humming": "HUMMING@25",
        "aiter": "AITER",
    },
    "bf16": {
        "triton": "TRITON BATCHED_TRITON",
        "batched_triton": "BATCHED_TRITON@27",
        "flashinfer_trtllm": "FLASHINFER_TRTLLM",
        "flashinfer_cutlass": "FLASHINFER_CUTLASS",
        "flashinfer_cutedsl": "FLASHINFER_CUTEDSL@35",
        "aiter": "AITER",
    },
}
GPT_OSS = """
    FLASHINFER_TRTLLM_MXFP4_BF16 FLASHINFER_TRTLLM_MXFP4_MXFP8
    AITER_MXFP4_BF16 AITER_TRITON_MXFP4_BF16@30 AITER_MXFP4_FP8 AITER_MXFP4_MXFP4 TRITON
    FLASHINFER_CUTLASS_MXFP4_BF16 FLASHINFER_CUTLASS_MXFP4_MXFP8 CUTLASS_MXFP4_MXFP4@32
    MARLIN BATCHED_MARLIN HUMMING@32 EMULATION@25
"""
DEEPSEEK = "FLASHINFER_TRTLLM_MXFP4_MXFP8 DEEPGEMM_MXFP4 MARLIN BATCHED_MARLIN HUMMING@32"
NVFP4 = """
    FLASHINFER_TRTLLM FLASHINFER_CUTEDSL FLASHINFER_CUTEDSL_BATCHED FLASHINFER_CUTLASS
    VLLM_CUTLASS MARLIN HUMMING@25 EMULATION
"""
NVFP4_CLAMPING = """
    FLASHINFER_TRTLLM FLASHINFER_CUTLASS MARLIN
    FLASHINFER_CUTEDSL@28 VLLM_CUTLASS@28 HUMMING@28 EMULATION@28
"""
FP8 = """
    AITER FLASHINFER_TRTLLM FLASHINFER_CUTLASS DEEPGEMM VLLM_CUTLASS TRITON MARLIN HUMMING@25
    BATCHED_DEEPGEMM BATCHED_VLLM_CUTLASS BATCHED_TRITON
"""
# The activations that an MXFP4 backend quantises to; the rest keep 16 bits.
MXFP4_ACTIVATIONS = {
    "DEEPGEMM_MXFP4": "fp8-block",
    "FLASHINFER_TRTLLM_MXFP4_MXFP8": "mxfp8",
    "FLASHINFER_CUTLASS_MXFP4_MXFP8": "mxfp8",
    "AITER_MXFP4_FP8": "mxfp4-a8",
    "AITER_MXFP4_MXFP4": "mxfp4-a4",
    "CUTLASS_MXFP4_MXFP4": "mxfp4-a4",
}


def candidates(d: Deployment) -> list[str]:
    by_scheme = {"mxfp4": _mxfp4, "nvfp4": _nvfp4, "fp8": _fp8, "bf16": _bf16}
    return by_scheme[d.quant.scheme](d)


def _requested(d: Deployment) -> list[str]:
    return list(listed(REQUESTS[d.quant.scheme].get(d.serve.moe_backend, ""), d.release))


def _ranked(d: Deployment, spec: str) -> list[str]:
    order = list(listed(spec, d.release))
    if d.release >= 32 and d.gpu.chip == "sm90" and "HUMMING" in order:
        order.remove("HUMMING")
        order.insert(order.index("MARLIN"), "HUMMING")
    return order


def _forces_marlin(d: Deployment) -> bool:
    return d.release <= 28 and bool(d.serve.switch("VLLM_TEST_FORCE_FP8_MARLIN"))


def _mxfp4(d: Deployment) -> list[str]:
    auto = d.serve.moe_backend == "auto"
    if d.mxfp4_oracle == "gpt-oss":
        return _by_activation(d, _ranked(d, GPT_OSS) if auto else _requested(d))
    if not auto:
        order = _requested(d)
        return _by_activation(d, order) if d.release == 29 else order
    if not d.gpu.rocm:
        return _ranked(d, DEEPSEEK)
    fallback = "TRITON_UNFUSED" if d.model.routing == "deepseek-v4" else "EMULATION@27"
    return _ranked(d, f"AITER_MXFP4_BF16 {fallback}")


def _by_activation(d: Deployment, order: list[str]) -> list[str]:
    auto = d.serve.moe_backend == "auto"
    wanted = _wanted_activation(d) if d.mxfp4_oracle == "gpt-oss" else None
    wide = [name for name in order if name not in MXFP4_ACTIVATIONS]
    shape = (d.model.hidden, d.model.intermediate, d.model.experts, d.layout.ep, d.gpu.chip)
    # vLLM singles out Qwen3.8-Flash-Next, on which it found AITER's W4A4 unreliable.
    singled_out = shape == (2560, 640, 512, 8, "gfx950") and 29 <= d.release <= 32
    if auto and wanted == "mxfp4-a4" and singled_out:
        return ["EMULATION"]
    if wanted is None:
        order = wide or order
    else:
        order = [n for n in order if MXFP4_ACTIVATIONS.get(n) == wanted or n == "EMULATION"]
        order += [name for name in wide if name not in order and d.release >= 32]
    return order + ["TRITON_UNFUSED"] * (auto and d.gpu.rocm and d.release <= 26)


def _wanted_activation(d: Deployment) -> str | None:
    if d.quant.format != "mxfp4":
        return d.quant.format
    return "mxfp8" if d.serve.quantization_config.get("moe") else None


def _nvfp4(d: Deployment) -> list[str]:
    if d.serve.moe_backend != "auto":
        order = _requested(d)
    else:
        order = ["MARLIN"] if _forces_marlin(d) else _ranked(d, NVFP4)
    return [name for name in order if not d.model.clamped or d.has(name, NVFP4_CLAMPING)]


def _fp8(d: Deployment) -> list[str]:
    order = _requested(d) if d.serve.moe_backend != "auto" else _fp8_auto(d)
    if d.quant.method != "compressed-tensors":
        return [name for name in order if "VLLM_CUTLASS" not in name]
    return order


def _fp8_auto(d: Deployment) -> list[str]:
    order = _ranked(d, FP8)
    if d.gpu.chip == "sm90" and d.quant.format == "fp8-block" and d.shard % 128 == 0:
        order.insert(0, "FLASHINFER_CUTLASS" if d.layout.ep > 1 else "TRITON")
    deep_gemm = {d.serve.switch(f"VLLM_{infix}USE_DEEP_GEMM") for infix in ("", "MOE_")}
    if False not in deep_gemm and True in deep_gemm:
        return ["DEEPGEMM", "BATCHED_DEEPGEMM"]
    inaccurate = d.gpu.chip == "sm100" and d.model.model_type.startswith("qwen3_5")
    if False in deep_gemm or (inaccurate and d.release >= 33):
        order = [name for name in order if "DEEPGEMM" not in name]
    if _forces_marlin(d):
        return ["MARLIN"]
    insists = d.release < 35 or d.serve.switch("VLLM_ROCM_USE_AITER_MOE")
    return ["AITER"] if _aiter_asked(d) and insists else order


def _aiter_asked(d: Deployment) -> bool:
    """vLLM heeds these two on any vendor's GPU."""
    use, moe = (d.serve.switch(f"VLLM_ROCM_USE_AITER{suffix}") for suffix in ("", "_MOE"))
    return bool(use) and moe is not False


def _bf16(d: Deployment) -> list[str]:
    if not d.has(d.serve.moe_backend, "auto humming@25 marlin@33"):
        return _requested(d)
    if _aiter_asked(d) and d.release <= 30:
        return ["AITER"]
    if d.gpu.rocm:
        return ["AITER", "TRITON", "BATCHED_TRITON"]
    if d.gpu.chip == "sm90" or (d.model.activation == "swigluoai" and d.release >= 25):
        last = "FLASHINFER_TRTLLM FLASHINFER_CUTLASS"
    else:
        last = "FLASHINFER_CUTLASS" if d.layout.dp > 1 else ""
    usual = "FLASHINFER_CUTEDSL@35 FLASHINFER_TRTLLM FLASHINFER_CUTLASS TRITON BATCHED_TRITON"
    return sorted(listed(usual, d.release), key=lambda name: d.has(name, last))
