"""The format that the experts end up in, once `--quantization` has had its say."""

from moepad.preflight.inputs.gpus import Gpu
from moepad.preflight.inputs.model import Model
from moepad.preflight.inputs.quant import Quant
from moepad.preflight.inputs.serve import Serve
from moepad.preflight.names import Format, Method
from moepad.preflight.rules.deployment import Deployment

SCHEMES = {
    "fp8": Format.FP8_DYNAMIC,
    "fp8_per_tensor": Format.FP8_DYNAMIC,
    "fp8_per_block": Format.FP8_BLOCK,
    "fp8_per_channel": Format.FP8_CHANNEL,
    "mxfp8": Format.MXFP8,
    "mxfp4": Format.MXFP4_A4,
    "nvfp4_per_token": Format.NVFP4,
    "int8_per_channel_weight_only": Format.W8A8,
}


def _asked(serve: Serve) -> str:
    """`--quantization-config` outranks the shorthand."""
    moe = serve.quantization_config.get("moe")
    if isinstance(moe, dict):
        return str(moe.get("weight")).removesuffix("_static") if set(moe) == {"weight"} else ""
    return str(moe or serve.quantization)


def deployment(model: Model, gpu: Gpu, release: int, serve: Serve) -> Deployment:
    format = SCHEMES.get(_asked(serve))
    if format and not model.quantised and not serve.quantization_config.get("targets"):
        quants = (Quant(format, Method.AT_LOAD),)
        model = model._replace(quants=quants, draft_quants=quants)
    if not model.quantised:
        model = model._replace(around=model.around.quantised_at_load(serve.quantization))
    return Deployment(model, model.quants[0], gpu, release, serve)
