"""Everything that the matrix does differently from one vLLM release to another."""

import inspect
from pathlib import Path
from typing import Any

from moepad.matrix.spec import Case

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
    """0.24 shuffles for an AITER that has no `gate_mode` and interleaves only for gpt-oss."""
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4

    return "is_guinterleave" in inspect.getsource(mxfp4)


def has_v1_runner() -> bool:
    """0.35 has only the V2 model runner, and refuses to be asked for the other."""
    from moepad.shared.patching import module_exists

    return module_exists("vllm.v1.worker.gpu_model_runner")


def _takes_8_bits(group: int) -> bool:
    """Some releases assert that there are no groups, and yet fail on a config that names none."""
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors_moe

    files = Path(inspect.getfile(compressed_tensors_moe)).parent.glob("*wna16*.py")
    source = "".join(file.read_text() for file in files)
    return "assert self.group_size == -1" not in source if group else "group_size is None" in source


def missing_feature(case: Case) -> str:
    """What the case needs that this vLLM lacks; empty if nothing."""
    import vllm.envs
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe import AiterExperts
    from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod

    parameters = inspect.signature(layer_factory()).parameters
    if case.experts.situ and "activation_situ_beta" not in parameters:
        return "this vLLM has no SITU activation"
    if case.experts.situ and "is_k3_situ_aiter" in inspect.getsource(
        Mxfp4MoEMethod.maybe_roundup_sizes
    ):
        return "this vLLM never pads SITU layers on AITER"
    if case.experts.clamped:
        activation = getattr(MoEActivation, CLAMPED_SWIGLU.upper(), None)
        if not AiterExperts._supports_activation(activation):
            return "this vLLM runs no such activation on AITER"
    encoding = case.experts.encoding
    if (encoding.packing, encoding.bits) == ("compressed-tensors", 8) and not _takes_8_bits(
        encoding.group
    ):
        return "this vLLM has no such 8-bit compressed-tensors experts"
    if A4W4_VARIABLE in case.env and A4W4_VARIABLE not in vllm.envs.environment_variables:
        return "this vLLM has no A4W4_DSV4 opt-in"
    return ""


def missing_part(case: Case) -> str:
    """As `missing_feature`, for a case about another layer than the routed experts."""
    if case.part != "gpt-oss in BF16":
        return ""
    from vllm.model_executor.models.gpt_oss import GptOssModel

    # In 0.24 it asks for the experts by names that they no longer have.
    loader = getattr(GptOssModel, "_load_weights_other", None)
    loads = not loader or "remap_moe_expert_weights" in loader.__code__.co_names
    return "" if loads else "this vLLM cannot load gpt-oss in BF16"


def compile_environment() -> dict[str, str]:
    """Before torch 2.12, Inductor takes the op's layer name only through vLLM's own backend."""
    from importlib.metadata import version

    major, minor = (int(part) for part in version("torch").split(".")[:2])
    return {"VLLM_USE_LAYERNAME": "0"} if (major, minor) < (2, 12) else {}
