"""Everything that the matrix does differently from one vLLM release to another."""

import inspect
import traceback
from typing import Any

from moepad.harness.spec import Case

A4W4_VARIABLE = "VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4"
CLAMPED_SWIGLU = "swigluoai_uninterleave"


def layer_factory() -> Any:
    from vllm.model_executor.layers.fused_moe import layer

    return getattr(layer, "FusedMoEFactory", None) or layer.FusedMoE


def bare_layer_quant_config(config: Any) -> Any:
    """Through 0.26, plain `mxfp4` means gpt-oss's method, and only DeepSeek asks for the other."""
    from vllm.model_executor.layers.quantization import mxfp4

    quant = config.quant_config
    if type(quant) is mxfp4.Mxfp4Config and not hasattr(quant, "_make_moe_method"):
        quant.get_quant_method = lambda layer, prefix: mxfp4.Mxfp4MoEMethod(layer.moe_config)
    return quant


def expects_gate_mode() -> bool:
    """0.24 shuffles for an AITER that has no `gate_mode` and interleaves only for gpt-oss. It alone
    lacks both of these."""
    from vllm.model_executor.layers.fused_moe import config, layer

    fields = inspect.signature(config.FusedMoEConfig).parameters
    return "intermediate_pad" in fields or hasattr(layer, "FusedMoEFactory")


def has_v1_runner() -> bool:
    """0.35 has only the V2 model runner, and refuses to be asked for the other."""
    from moepad.shared.patching import module_exists

    return module_exists("vllm.v1.worker.gpu_model_runner")


def missing_feature(case: Case) -> str:
    """What the case needs that this vLLM lacks; empty if nothing."""
    import vllm.envs
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe import AiterExperts

    parameters = inspect.signature(layer_factory()).parameters
    if case.experts.situ and "activation_situ_beta" not in parameters:
        return "this vLLM has no SITU activation"
    if case.experts.clamped:
        activation = getattr(MoEActivation, CLAMPED_SWIGLU.upper(), None)
        if not AiterExperts._supports_activation(activation):
            return "this vLLM runs no such activation on AITER"
    if A4W4_VARIABLE in case.env and A4W4_VARIABLE not in vllm.envs.environment_variables:
        return "this vLLM has no A4W4_DSV4 opt-in"
    return ""


def missing_padding(case: Case, layer: Any) -> str:
    """As `missing_feature`, for what shows only in the built layer."""
    config = layer.moe_config
    if case.experts.situ and config.intermediate_size_per_partition * config.tp_size == (
        case.experts.intermediate
    ):
        return "this vLLM never pads SITU layers on AITER"
    return ""


def missing_by_error(case: Case, error: Exception) -> str:
    """As `missing_feature`, for what shows only in the way that vLLM fails."""
    in_wna16 = any("wna16" in each.filename for each in traceback.extract_tb(error.__traceback__))
    encoding = case.experts.encoding
    # Some releases assert that there are no groups, and yet fail on a config that names none.
    eight_bits = (encoding.packing, encoding.bits) == ("compressed-tensors", 8)
    if eight_bits and in_wna16 and isinstance(error, AssertionError | TypeError):
        return "this vLLM has no such 8-bit compressed-tensors experts"
    # In 0.24 it asks for the experts by names that they no longer have.
    if case.part == "gpt-oss in BF16" and isinstance(error, KeyError):
        return "this vLLM cannot load gpt-oss in BF16"
    return ""


def compile_environment() -> dict[str, str]:
    """Before torch 2.12, Inductor takes the op's layer name only through vLLM's own backend."""
    from importlib.metadata import version

    major, minor = (int(part) for part in version("torch").split(".")[:2])
    return {"VLLM_USE_LAYERNAME": "0"} if (major, minor) < (2, 12) else {}
