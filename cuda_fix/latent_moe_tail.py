"""latent-moe-tail: keep Kimi-K3 from a fused path that leaves hidden channels out.

On a large batch, each TP rank projects the routed experts' output up to its own run of the hidden
channels. The run is the hidden size over the experts' shards, rounded down. So the last channels
get nothing where that leaves a rest, and most get nothing where DP cuts the experts too. vLLM's
plain path, which it takes under expert parallelism, is right at any size.
"""

from collections.abc import Iterator
from typing import Any

from moepad.shared import fix_log
from moepad.shared.fix import Fault, Fix, Function, ModelBuild, Patch
from moepad.shared.formats import is_a
from moepad.shared.padding import lost_channels

_ID = "latent-moe-tail"
_RUNNER = "vllm.models.kimi_k3.nvidia.latent_moe_runner"
_CURE = "Add --enable-expert-parallel"


def _never() -> bool:
    return False


def _fault(runner: Any) -> str:
    """It reads the sizes first, so that a layout which loses nothing depends on nothing else."""
    from vllm.distributed import get_tensor_model_parallel_world_size

    ranks, shards = get_tensor_model_parallel_world_size(), runner.moe_config.tp_size
    transform = runner.routed_output_transform if shards > 1 else None
    if transform is None:
        return ""
    hidden = len(transform.up_proj.weight)
    lost = lost_channels(hidden, ranks, shards)
    if lost and type(runner)._use_fused_path(runner):
        return f"the fused path would leave out {lost} of the {hidden} hidden channels in prefill"
    return ""


def _wrap_init(original: Function) -> Function:
    def init(runner: Any, *args: Any, **kwargs: Any) -> None:
        original(runner, *args, **kwargs)
        try:
            fault = _fault(runner)
        except AttributeError as error:  # other fixes may have lifted the check that kept it safe
            doubt = Fault("Kimi-K3 may lose hidden channels", _CURE, certain=False)
            fix_log.unrecognised(_ID, f"it cannot read this vLLM's runner ({error})", doubt)
            return
        if fault:
            runner._use_fused_path = _never
            fix_log.took_effect(_ID, id(runner), f"{fault}, so the layer takes vLLM's plain path")

    return init


def _faults(build: ModelBuild) -> Iterator[Fault]:
    """By the runner's class or by its method, so that a release may rename or move one."""
    for module in build.model.modules():
        is_latent = is_a(type(module), "LatentMoERunner") or hasattr(module, "_use_fused_path")
        if is_latent and (detail := _fault(module)):
            yield Fault(detail, _CURE, missed=module._use_fused_path is not _never)


FIX = Fix(
    id=_ID,
    symptom="on NVIDIA, Kimi-K3 loses hidden channels in a prefill of over 256 tokens, with no "
    "error, if TP does not divide its hidden size or DP cuts its experts",
    upstream="https://github.com/vllm-project/vllm/blob/main/vllm/models/kimi_k3/nvidia/"
    "latent_moe_runner.py",
    retirement="vLLM takes that path only where the TP ranks' runs cover the hidden size",
    faults=_faults,
    patches=(Patch(_RUNNER, "LatentMoERunner.__init__", _wrap_init, ("self",), optional=True),),
)
