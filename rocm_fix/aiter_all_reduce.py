"""aiter-all-reduce: have vLLM pass over AITER's all-reduce where that has disabled itself.

It does so on any number of ranks but 2, 4, 6 and 8, and across nodes. vLLM's plain all-reduce asks,
and goes on to RCCL. Its fused norms ask only whether there is one: the compiled RMSNorm then
crashes, and MiniMax-M2's norm gets uninitialised memory back.
"""

from collections.abc import Iterator
from typing import Any

from moepad.shared import fix_log
from moepad.shared.architectures import ALWAYS_FUSED_HIDDEN, aiter_all_reduce_is_off
from moepad.shared.fix import Fault, Fix, Function, ModelBuild, Patch
from moepad.shared.formats import is_a
from moepad.shared.signs import Sign

_ID = "aiter-all-reduce"


def _is_disabled(all_reduce: Any) -> bool:
    return bool(getattr(all_reduce, "disabled", False))


def _took_effect() -> None:
    effect = "AITER's all-reduce has disabled itself on these ranks, so no norm is fused with it"
    fix_log.took_effect(_ID, "all-reduce", effect)


def _wrap_communicator(original: Function) -> Function:
    """Drops an all-reduce that has disabled itself, as vLLM itself does for the DP group."""

    def init(communicator: Any, *args: Any, **kwargs: Any) -> None:
        original(communicator, *args, **kwargs)
        if _is_disabled(getattr(communicator, "aiter_ar_comm", None)):
            communicator.aiter_ar_comm = None
            _took_effect()

    return init


def _wrap_pass(original: Function) -> Function:
    """In vLLM 0.24 the pass makes an all-reduce of its own."""

    def init(fusion: Any, *args: Any, **kwargs: Any) -> None:
        from vllm._aiter_ops import rocm_aiter_ops

        original(fusion, *args, **kwargs)
        if not fusion.disabled and _is_disabled(rocm_aiter_ops.get_aiter_allreduce()):
            fusion.disabled = True
            _took_effect()

    return init


def _disables_itself(config: Any) -> bool:
    """Whether AITER's all-reduce would disable itself. It goes by the sizes, since a dry run has no
    communicator to ask."""
    from vllm import envs
    from vllm.platforms import current_platform

    if not (current_platform.is_rocm() and envs.VLLM_ROCM_USE_AITER):
        return False
    parallel = config.parallel_config
    wanted = getattr(envs, "VLLM_ROCM_USE_AITER_CUSTOM_AR", True)
    if not wanted or parallel.disable_custom_all_reduce:
        return False
    ranks, gpus = parallel.tensor_parallel_size, parallel.world_size * parallel.data_parallel_size
    return aiter_all_reduce_is_off(ranks, gpus // parallel.nnodes)


def _faults(build: ModelBuild) -> Iterator[Fault]:
    if not _disables_itself(build.config):
        return
    compilation, cure = build.config.compilation_config, "Add --disable-custom-all-reduce"
    detail = "AITER's all-reduce disables itself on these TP ranks"
    fuses = compilation.mode and compilation.pass_config.fuse_allreduce_rms
    if fuses and build.model_config.get_hidden_size() in ALWAYS_FUSED_HIDDEN:
        yield Fault(f"{detail}, and vLLM still fuses the norms with it", cure)
    elif any(is_a(type(each), "MiniMaxText01RMSNormTP") for each in build.model.modules()):
        yield Fault(f"{detail}, and the attention's norm may still call it", cure, certain=False)


FIX = Fix(
    id=_ID,
    symptom="with AITER at a TP size of 3, 5 or 7, or across nodes, start-up stops with "
    "`'CustomAllreduce' object has no attribute 'world_size'`, or MiniMax-M2 writes garbage",
    upstream="https://github.com/vllm-project/vllm/blob/main/vllm/compilation/passes/fusion/"
    "allreduce_rms_fusion.py",
    retirement="vLLM's fused norms ask whether AITER's all-reduce is disabled",
    faults=_faults,
    signs=(Sign("'CustomAllreduce' object has no attribute 'world_size'"),),
    patches=(
        Patch(
            "vllm.distributed.device_communicators.cuda_communicator",
            "CudaCommunicator.__init__",
            _wrap_communicator,
            ("self",),
        ),
        Patch(
            "vllm.compilation.passes.fusion.allreduce_rms_fusion",
            "RocmAiterAllReduceFusionPass.__init__",
            _wrap_pass,
            ("self",),
            optional=True,
        ),
    ),
)
