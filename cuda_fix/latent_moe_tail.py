"""latent-moe-tail: keep Kimi-K3 from a fused path that leaves hidden channels out.

On a large batch, each TP rank projects the routed experts' output up to its own run of the hidden
channels. The run is the hidden size over the experts' shards, rounded down. So the last channels
get nothing where that leaves a rest, and most get nothing where DP cuts the experts too. vLLM's
plain path, which it takes under expert parallelism, is right at any size.
"""

from typing import Any

from moepad.shared import fix_log
from moepad.shared.fix import Fix, Function, Patch
from moepad.shared.padding import lost_channels

_ID = "latent-moe-tail"
_RUNNER = "vllm.models.kimi_k3.nvidia.latent_moe_runner"


def _fault(runner: Any) -> str:
    from vllm.distributed import get_tensor_model_parallel_world_size

    if not runner._use_fused_path():
        return ""
    hidden = len(runner.routed_output_transform.up_proj.weight)
    ranks, shards = get_tensor_model_parallel_world_size(), runner.moe_config.tp_size
    if lost := lost_channels(hidden, ranks, shards):
        return f"the fused path would leave out {lost} of the {hidden} hidden channels in prefill"
    return ""


def _never() -> bool:
    return False


def _wrap_init(original: Function) -> Function:
    def init(runner: Any, *args: Any, **kwargs: Any) -> None:
        original(runner, *args, **kwargs)
        try:
            fault = _fault(runner)
        except AttributeError as error:  # other fixes may have lifted the check that kept it safe
            raise fix_log.RefusedError(
                f"moepad: {_ID}: cannot tell whether this vLLM's Kimi-K3 keeps every hidden "
                f"channel ({error}). Add --enable-expert-parallel, or look for a newer vllm-moepad."
            ) from error
        if fault:
            runner._use_fused_path = _never
            fix_log.took_effect(_ID, id(runner), f"{fault}, so the layer takes vLLM's plain path")

    return init


FIX = Fix(
    id=_ID,
    symptom="on NVIDIA, Kimi-K3 loses hidden channels in a prefill of over 256 tokens, with no "
    "error, if TP does not divide its hidden size or DP cuts its experts",
    upstream="https://github.com/vllm-project/vllm/blob/main/vllm/models/kimi_k3/nvidia/"
    "latent_moe_runner.py",
    retirement="vLLM takes that path only where the TP ranks' runs cover the hidden size",
    patches=(Patch(_RUNNER, "LatentMoERunner.__init__", _wrap_init, ("self",), optional=True),),
)
