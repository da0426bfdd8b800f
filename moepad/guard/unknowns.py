"""The parts of a built model that the plugin does not know, and so cannot vouch for."""

from collections.abc import Iterator

from moepad.load_fix.reshard.features import server_flags
from moepad.shared.admission import admitted_by
from moepad.shared.architectures import CHECKED_LOADERS
from moepad.shared.features import unknown_load
from moepad.shared.fix import ModelBuild
from moepad.shared.kernels import kernel_of
from moepad.shared.layers import backend_of, layer_padding
from moepad.shared.state import state_of


def _is_padded(build: ModelBuild) -> bool:
    """Whether vLLM or a fix has padded the model. Without padding, no loader can get any wrong."""
    paddings = (layer_padding(layer.moe_config, layer) for layer in build.layers)
    states = (state_of(getattr(each, "moe_config", each)) for each in build.model.modules())
    return any(each.hidden_pad or each.intermediate_pad for each in paddings) or any(
        each.resharded_by or each.spare_experts for each in states
    )


def _loaders(build: ModelBuild) -> Iterator[str]:
    flags, name = server_flags(build.config), build.model_config.architecture
    is_cut = any(max(x.moe_config.tp_size, x.moe_config.ep_size) > 1 for x in build.layers)
    unknown = unknown_load(flags)
    is_checked = name in CHECKED_LOADERS or admitted_by(build.model_config)
    if (unknown or (is_cut and not is_checked)) and _is_padded(build):
        loader = unknown or f"the weight loader of {name}"
        yield f"this model is padded, and {loader} has not been checked with padding"


def of(build: ModelBuild) -> Iterator[str]:
    """What the guard does not know of a model that is padded, or should have routed experts."""
    name, stages = (
        build.model_config.architecture,
        build.config.parallel_config.pipeline_parallel_size,
    )
    stage_may_have_none = stages > 1 and name in CHECKED_LOADERS
    if build.model_config.is_moe and not build.layers and not stage_may_have_none:
        yield f"the experts of {name} are not in vLLM's own MoE layer"
    try:
        for layer in build.layers:
            if not (kernel := kernel_of(layer.quant_method, backend_of(layer))).known:
                yield f"the sizes that the {kernel.name} kernel takes are unknown"
        yield from _loaders(build)
    except Exception as error:
        yield f"this vLLM's MoE layer cannot be read ({error!r})"
