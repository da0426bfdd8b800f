"""DeepGEMM's MegaMoE, a layer of its own that takes whole experts and pads nothing."""

from moepad.preflight.errors import NoBackendError, NotModelledError
from moepad.preflight.inputs.families import DEEPSEEK_V4, DEEPSEEK_V41
from moepad.preflight.names import Backend, CallStyle, Chip, Format, Method
from moepad.preflight.rules.deployment import Choice, Deployment

MULTIPLE = 128


def choose(d: Deployment) -> Choice:
    if d.model.family not in (DEEPSEEK_V4, DEEPSEEK_V41) or d.gpu.rocm:
        raise NotModelledError("deep_gemm_mega_moe is modelled only for DeepSeek-V4 on NVIDIA")
    if (d.quant.format, d.quant.method) != (Format.MXFP4, Method.FP8):
        raise NotModelledError(f"MegaMoE is not modelled for these {d.quant.format} experts")
    needs = {
        "--enable-expert-parallel": d.layout.expert_parallel,
        "a B200 or its kin, or from 0.35 Hopper": d.has(
            d.gpu.chip, (Chip.SM100, Chip.SM90.since(35))
        ),
        f"sizes that are multiples of {MULTIPLE}": not (d.hidden % MULTIPLE or d.shard % MULTIPLE),
        "as many experts on each rank": (d.model.experts + d.serve.redundant_experts) % d.layout.ep
        == 0,
    }
    for what, met in needs.items():
        if not met:
            raise NoBackendError(f"MegaMoE needs {what}")
    return Choice(Backend.DEEPGEMM_MEGA_MOE, CallStyle.MODULAR)
