"""The backends that vLLM tries for each storage, best first."""

from enum import Enum, auto

from moepad.preflight.names import (
    Activation,
    Backend,
    Chip,
    Dated,
    Format,
    Method,
    Names,
    Oracle,
    Request,
    Routing,
    Storage,
    listed,
)
from moepad.preflight.rules.deployment import Deployment

# What each value of --moe-backend stands for.
REQUESTS: dict[Storage, dict[Request, Names[Backend]]] = {
    Storage.MXFP4: {
        Request.CUTLASS: (Backend.CUTLASS_MXFP4_MXFP4.since(36),),
        Request.DEEP_GEMM: (Backend.DEEPGEMM_MXFP4,),
        Request.FLASHINFER_TRTLLM: (
            Backend.FLASHINFER_TRTLLM_MXFP4_BF16,
            Backend.FLASHINFER_TRTLLM_MXFP4_MXFP8,
        ),
        Request.FLASHINFER_CUTLASS: (
            Backend.FLASHINFER_CUTLASS_MXFP4_BF16,
            Backend.FLASHINFER_CUTLASS_MXFP4_MXFP8,
        ),
        Request.TRITON: (Backend.TRITON,),
        Request.TRITON_UNFUSED: (Backend.TRITON_UNFUSED,),
        Request.MARLIN: (Backend.MARLIN, Backend.BATCHED_MARLIN),
        Request.HUMMING: (Backend.HUMMING,),
        Request.AITER: (
            Backend.AITER_MXFP4_MXFP8.since(36),
            Backend.AITER_MXFP4_BF16,
            Backend.AITER_TRITON_MXFP4_BF16.since(30),
            Backend.AITER_MXFP4_FP8,
            Backend.AITER_MXFP4_MXFP4,
        ),
        Request.AITER_TRITON_MXFP4_BF16: (Backend.AITER_TRITON_MXFP4_BF16.since(30),),
        Request.B12X: (Backend.B12X_MXFP4_MXFP8.since(29), Backend.B12X_MXFP4_BF16.since(29)),
        Request.EMULATION: (Backend.EMULATION,),
    },
    Storage.NVFP4: {
        Request.CUTLASS: (Backend.VLLM_CUTLASS,),
        Request.FLASHINFER_TRTLLM: (Backend.FLASHINFER_TRTLLM,),
        Request.FLASHINFER_CUTLASS: (Backend.FLASHINFER_CUTLASS,),
        Request.FLASHINFER_CUTEDSL: (
            Backend.FLASHINFER_CUTEDSL,
            Backend.FLASHINFER_CUTEDSL_BATCHED,
        ),
        Request.MARLIN: (Backend.MARLIN,),
        Request.HUMMING: (Backend.HUMMING.since(25),),
        Request.B12X: (Backend.B12X.since(29),),
        Request.FLASHINFER_B12X: (Backend.FLASHINFER_B12X,),
        Request.EMULATION: (Backend.EMULATION,),
    },
    Storage.FP8: {
        Request.TRITON: (Backend.TRITON, Backend.BATCHED_TRITON),
        Request.DEEP_GEMM: (Backend.DEEPGEMM, Backend.BATCHED_DEEPGEMM),
        Request.CUTLASS: (Backend.VLLM_CUTLASS, Backend.BATCHED_VLLM_CUTLASS),
        Request.FLASHINFER_TRTLLM: (Backend.FLASHINFER_TRTLLM,),
        Request.FLASHINFER_CUTLASS: (Backend.FLASHINFER_CUTLASS,),
        Request.MARLIN: (Backend.MARLIN,),
        Request.HUMMING: (Backend.HUMMING.since(25),),
        Request.AITER: (Backend.AITER,),
    },
    Storage.MXFP8: {
        Request.FLASHINFER_TRTLLM: (Backend.FLASHINFER_TRTLLM,),
        Request.DEEP_GEMM: (Backend.DEEPGEMM,),
        Request.MARLIN: (Backend.MARLIN,),
        Request.AITER: (Backend.AITER_MXFP8.since(25),),
        Request.HUMMING: (Backend.HUMMING.since(25),),
        Request.TRITON: (Backend.TRITON_MXFP8.since(25),),
    },
    Storage.MXFP6: {Request.HUMMING: (Backend.HUMMING.since(36),)},
    Storage.W8A8: {Request.TRITON: (Backend.TRITON,)},
    Storage.INTEGERS: {
        Request.MARLIN: (Backend.MARLIN,),
        Request.TRITON: (Backend.TRITON,),
        Request.HUMMING: (Backend.HUMMING,),
    },
    Storage.BF16: {
        Request.TRITON: (Backend.TRITON, Backend.BATCHED_TRITON),
        Request.BATCHED_TRITON: (Backend.BATCHED_TRITON.since(27),),
        Request.FLASHINFER_TRTLLM: (Backend.FLASHINFER_TRTLLM,),
        Request.FLASHINFER_CUTLASS: (Backend.FLASHINFER_CUTLASS,),
        Request.FLASHINFER_CUTEDSL: (Backend.FLASHINFER_CUTEDSL.since(35),),
        Request.AITER: (Backend.AITER,),
    },
}
GPT_OSS = (
    Backend.FLASHINFER_TRTLLM_MXFP4_BF16,
    Backend.FLASHINFER_TRTLLM_MXFP4_MXFP8,
    Backend.AITER_MXFP4_MXFP8.since(36),
    Backend.AITER_MXFP4_BF16,
    Backend.AITER_TRITON_MXFP4_BF16.since(30),
    Backend.AITER_MXFP4_FP8,
    Backend.AITER_MXFP4_MXFP4,
    Backend.TRITON,
    Backend.FLASHINFER_CUTLASS_MXFP4_BF16,
    Backend.FLASHINFER_CUTLASS_MXFP4_MXFP8,
    Backend.CUTLASS_MXFP4_MXFP4.since(32),
    Backend.DEEPGEMM_MXFP4.since(36),
    Backend.MARLIN,
    Backend.BATCHED_MARLIN,
    Backend.HUMMING.since(32),
    Backend.EMULATION.since(25),
)
DEEPSEEK = (
    Backend.FLASHINFER_TRTLLM_MXFP4_MXFP8,
    Backend.DEEPGEMM_MXFP4,
    Backend.MARLIN,
    Backend.BATCHED_MARLIN,
    Backend.HUMMING.since(32),
)
NVFP4 = (
    Backend.FLASHINFER_TRTLLM,
    Backend.FLASHINFER_CUTEDSL,
    Backend.FLASHINFER_CUTEDSL_BATCHED,
    Backend.FLASHINFER_CUTLASS,
    Backend.VLLM_CUTLASS,
    Backend.MARLIN,
    Backend.HUMMING.since(25),
    Backend.EMULATION,
)
NVFP4_CLAMPING = (
    Backend.FLASHINFER_TRTLLM,
    Backend.FLASHINFER_CUTLASS,
    Backend.MARLIN,
    Backend.FLASHINFER_CUTEDSL.since(28),
    Backend.VLLM_CUTLASS.since(28),
    Backend.HUMMING.since(28),
    Backend.EMULATION.since(28),
    Backend.B12X,
)
NVFP4_BY_TOKEN = (
    Backend.FLASHINFER_TRTLLM,
    Backend.FLASHINFER_CUTEDSL.since(32),
    Backend.MARLIN,
    Backend.EMULATION.since(36),
)
FP8 = (
    Backend.AITER,
    Backend.FLASHINFER_TRTLLM,
    Backend.FLASHINFER_CUTLASS,
    Backend.DEEPGEMM,
    Backend.VLLM_CUTLASS,
    Backend.TRITON,
    Backend.MARLIN,
    Backend.HUMMING.since(25),
    Backend.BATCHED_DEEPGEMM,
    Backend.BATCHED_VLLM_CUTLASS,
    Backend.BATCHED_TRITON,
)


class Fed(Enum):
    """What a kernel's activations are quantised to."""

    FP8_BLOCK = auto()
    FP8 = auto()
    MXFP8 = auto()
    MXFP4 = auto()


# The other MXFP4 backends keep 16 bits.
MXFP4_ACTIVATIONS = {
    Backend.DEEPGEMM_MXFP4: Fed.FP8_BLOCK,
    Backend.FLASHINFER_TRTLLM_MXFP4_MXFP8: Fed.MXFP8,
    Backend.FLASHINFER_CUTLASS_MXFP4_MXFP8: Fed.MXFP8,
    Backend.B12X_MXFP4_MXFP8: Fed.MXFP8,
    Backend.AITER_MXFP4_FP8: Fed.FP8,
    Backend.AITER_MXFP4_MXFP4: Fed.MXFP4,
    Backend.CUTLASS_MXFP4_MXFP4: Fed.MXFP4,
}
AITER_REQUESTS = (Request.AITER, Request.AITER_TRITON_MXFP4_BF16)
B12X_REQUESTS = (Request.B12X, Request.FLASHINFER_B12X)
"""vLLM never picks these by itself."""
FORCE_A16 = "VLLM_B12X_MOE_FP4_FORCE_A16"
"""Keeps the activations of `b12x` in 16 bits."""
TRTLLM_MXFP4 = (Backend.FLASHINFER_TRTLLM_MXFP4_BF16, Backend.FLASHINFER_TRTLLM_MXFP4_MXFP8)
CUTLASS_FP8 = (Backend.VLLM_CUTLASS, Backend.BATCHED_VLLM_CUTLASS)
DEEP_GEMM = (Backend.DEEPGEMM, Backend.BATCHED_DEEPGEMM)
# With these, unquantised experts get vLLM's own choice.
AS_AUTO_FOR_BF16 = (Request.AUTO, Request.HUMMING.since(25), Request.MARLIN.since(33))


def candidates(d: Deployment) -> list[Backend]:
    by_storage = {
        Storage.MXFP4: _mxfp4,
        Storage.NVFP4: _nvfp4,
        Storage.FP8: _fp8,
        Storage.BF16: _bf16,
    }
    return by_storage.get(d.quant.storage, _as_listed)(d)


def _requested(d: Deployment) -> list[Backend]:
    return listed(REQUESTS[d.quant.storage].get(Request(d.serve.moe_backend), ()), d.release)


def _ranked(d: Deployment, names: Names[Backend]) -> list[Backend]:
    order = listed(names, d.release)
    if (
        d.release >= 32
        and d.gpu.chip is Chip.SM90
        and {Backend.HUMMING, Backend.MARLIN} <= {*order}
    ):
        order.remove(Backend.HUMMING)
        order.insert(order.index(Backend.MARLIN), Backend.HUMMING)
    if d.gpu.chip is Chip.SM120 and names is GPT_OSS:
        order.remove(Backend.TRITON)
        order.insert(order.index(Backend.BATCHED_MARLIN) + 1, Backend.TRITON)
    return order


def _as_listed(d: Deployment) -> list[Backend]:
    if d.serve.moe_backend != Request.AUTO:
        return _requested(d)
    order = tuple(name for names in REQUESTS[d.quant.storage].values() for name in names)
    return _ranked(
        d, (*order, *([Backend.EMULATION.since(27)] if d.quant.storage is Storage.MXFP8 else []))
    )


def _forces_marlin(d: Deployment) -> bool:
    return d.release <= 28 and bool(d.serve.switch("VLLM_TEST_FORCE_FP8_MARLIN"))


def _mxfp4_on_b12x(d: Deployment) -> list[Backend]:
    """Unlike the other backends, it prefers 8-bit activations where nothing asks for any."""
    order = _requested(d)
    if d.serve.switch(FORCE_A16):
        return [name for name in order if name not in MXFP4_ACTIVATIONS]
    wanted = _wanted_activation(d) if d.mxfp4_oracle is Oracle.GPT_OSS else None
    free = wanted is None or (wanted is Fed.MXFP4 and d.release >= 36)
    return order if free else _by_activation(d, order)


def _mxfp4(d: Deployment) -> list[Backend]:
    if d.serve.moe_backend == Request.B12X:
        return _mxfp4_on_b12x(d)
    unasked = d.serve.moe_backend == Request.AUTO
    if d.mxfp4_oracle is Oracle.GPT_OSS:
        return _by_activation(d, _ranked(d, GPT_OSS) if unasked else _requested(d))
    if not unasked:
        order = _requested(d)
        return _by_activation(d, order) if d.release == 29 else order
    if not d.gpu.rocm:
        return _ranked(d, DEEPSEEK)
    fallback: Backend | Dated[Backend] = (
        Backend.TRITON_UNFUSED
        if d.model.routing is Routing.DEEPSEEK_V4
        else Backend.EMULATION.since(27)
    )
    return _ranked(d, (Backend.AITER_MXFP4_MXFP8.since(36), Backend.AITER_MXFP4_BF16, fallback))


def _by_activation(d: Deployment, order: list[Backend]) -> list[Backend]:
    unasked = d.serve.moe_backend == Request.AUTO
    wanted = _wanted_activation(d) if d.mxfp4_oracle is Oracle.GPT_OSS else None
    wide = [name for name in order if name not in MXFP4_ACTIVATIONS]
    shape = (d.model.hidden, d.model.intermediate, d.model.experts, d.layout.ep, d.gpu.chip)
    # vLLM singles out Qwen3.8-Flash-Next, on which it found AITER's W4A4 unreliable.
    singled_out = shape == (2560, 640, 512, 8, Chip.GFX950) and 29 <= d.release <= 32
    if unasked and wanted is Fed.MXFP4 and singled_out:
        return [Backend.EMULATION]
    if wanted is None:
        order = wide or order
    else:
        order = [n for n in order if MXFP4_ACTIVATIONS.get(n) == wanted or n is Backend.EMULATION]
        order += [name for name in wide if name not in order and d.release >= 32]
    if d.quant.method is Method.COMPRESSED_TENSORS:
        order.sort(key=lambda name: name is Backend.EMULATION)
    return order + ([Backend.TRITON_UNFUSED] if unasked and d.gpu.rocm and d.release <= 26 else [])


def _wanted_activation(d: Deployment) -> Fed | None:
    if d.quant.method is Method.COMPRESSED_TENSORS and d.serve.moe_backend == Request.DEEP_GEMM:
        return Fed.FP8_BLOCK
    if d.quant.format is Format.MXFP4:
        return Fed.MXFP8 if d.serve.quantization_config.get("moe") else None
    return Fed.MXFP4 if d.quant.format is Format.MXFP4_A4 else Fed.FP8


def _nvfp4(d: Deployment) -> list[Backend]:
    if d.serve.moe_backend != Request.AUTO:
        order = _requested(d)
    else:
        order = [Backend.MARLIN] if _forces_marlin(d) else _ranked(d, NVFP4)
    if d.quant.method is Method.AT_LOAD and d.release >= 31:
        order = [name for name in order if d.has(name, NVFP4_BY_TOKEN)]
    return [name for name in order if not d.clamped or d.has(name, NVFP4_CLAMPING)]


def _fp8(d: Deployment) -> list[Backend]:
    order = _requested(d) if d.serve.moe_backend != Request.AUTO else _fp8_auto(d)
    by_row_at_load = (d.quant.method, d.quant.format) == (Method.AT_LOAD, Format.FP8_CHANNEL)
    if d.quant.method is not Method.COMPRESSED_TENSORS and not by_row_at_load:
        return [name for name in order if name not in CUTLASS_FP8]
    return order


def _fp8_auto(d: Deployment) -> list[Backend]:
    order = _ranked(d, FP8)
    if (
        d.gpu.chip is Chip.SM90
        and d.quant.format is Format.FP8_BLOCK
        and (d.shard % 128 == 0 or d.quant.method is Method.AT_LOAD)
    ):
        order.insert(0, Backend.FLASHINFER_CUTLASS if d.layout.ep > 1 else Backend.TRITON)
    deep_gemm = {d.serve.switch(f"VLLM_{infix}USE_DEEP_GEMM") for infix in ("", "MOE_")}
    if False not in deep_gemm and True in deep_gemm:
        return list(DEEP_GEMM)
    inaccurate = d.gpu.chip is Chip.SM100 and d.model.model_type.startswith("qwen3_5")
    if False in deep_gemm or (inaccurate and d.release >= 33):
        order = [name for name in order if name not in DEEP_GEMM]
    if _forces_marlin(d):
        return [Backend.MARLIN]
    insists = d.release < 35 or d.serve.switch("VLLM_ROCM_USE_AITER_MOE")
    return [Backend.AITER] if _aiter_asked(d) and insists else order


def _aiter_asked(d: Deployment) -> bool:
    """vLLM heeds these two on any vendor's GPU."""
    use, moe = (d.serve.switch(f"VLLM_ROCM_USE_AITER{suffix}") for suffix in ("", "_MOE"))
    return bool(use) and moe is not False


def _bf16(d: Deployment) -> list[Backend]:
    if not d.has(Request(d.serve.moe_backend), AS_AUTO_FOR_BF16):
        return _requested(d)
    if _aiter_asked(d) and d.release <= 30:
        return [Backend.AITER]
    if d.gpu.rocm:
        return [Backend.AITER, Backend.TRITON, Backend.BATCHED_TRITON]
    if d.gpu.chip is Chip.SM90 or (d.model.activation is Activation.SWIGLUOAI and d.release >= 25):
        last = [Backend.FLASHINFER_TRTLLM, Backend.FLASHINFER_CUTLASS]
    else:
        last = [Backend.FLASHINFER_CUTLASS] if d.layout.dp > 1 else []
    usual = (
        Backend.FLASHINFER_CUTEDSL.since(35),
        Backend.FLASHINFER_TRTLLM,
        Backend.FLASHINFER_CUTLASS,
        Backend.TRITON,
        Backend.BATCHED_TRITON,
    )
    return sorted(listed(usual, d.release), key=lambda name: name in last)
