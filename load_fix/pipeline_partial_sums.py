"""pipeline-partial-sums: send each TP rank's own hidden states to the next pipeline stage.

DeepSeek-V3.2 and GLM-5 leave a layer's last all-reduce to the next layer, so a stage ends with
another part of that sum on every TP rank. vLLM takes the parts to be equal: each rank sends only a
slice of its own, and the next stage joins the slices. Here each rank sends all of its part.
"""

import sys
from collections.abc import Iterator
from typing import Any

from moepad.shared import fix_log
from moepad.shared.fix import Fault, Fix, ModelBuild, Patch, Stage, Step
from moepad.shared.pipeline_stages import received_by, stage_of

_ID = "pipeline-partial-sums"
_SENDS_SLICES = "_should_use_all_gather"
_EFFECT = "each TP rank sends the next pipeline stage all of its hidden states"


def _sends_partial_sums(build: ModelBuild) -> bool:
    """The same on every stage. A model that vLLM has mended adds the sum to the residual, and sends
    one tensor."""
    parallel = build.config.parallel_config
    if 1 in (parallel.tensor_parallel_size, parallel.pipeline_parallel_size):
        return False
    stage = stage_of(build.model)
    own_code = (sys.modules.get(each.__module__) for each in type(stage).__mro__)
    defers = any(hasattr(module, "fused_allreduce_rms_norm") for module in own_code)
    return defers and "residual" in received_by(stage)


def _never(*args: Any, **kwargs: Any) -> bool:
    return False


def _mend(build: ModelBuild) -> None:
    from vllm.distributed import get_pp_group

    if fix_log.decide(_ID, _sends_partial_sums, build):
        setattr(get_pp_group(), _SENDS_SLICES, _never)
        fix_log.took_effect(_ID, id(build.model), _EFFECT)


def _faults(build: ModelBuild) -> Iterator[Fault]:
    if _sends_partial_sums(build):
        detail = "a pipeline stage gets slices of the TP ranks' partial sums in place of their sum"
        yield Fault(detail, "Use TP or PP alone")


FIX = Fix(
    id=_ID,
    symptom="with TP and pipeline parallelism together, DeepSeek-V3.2 and GLM-5 write wrong text "
    "with no error",
    upstream="https://github.com/vllm-project/vllm/blob/main/vllm/models/deepseek_v32/nvidia/"
    "model.py",
    retirement="the model completes its all-reduce before a stage ends (0.34.0 and later)",
    patches=(Patch("vllm.distributed.parallel_state", f"GroupCoordinator.{_SENDS_SLICES}"),),
    faults=_faults,
    steps=(Step(Stage.MEND, _mend),),
)
