"""Keeps vLLM's refusal of a TP size that does not divide the hidden size, for untried models.

vLLM's checks on the vocabulary and the MLPs have always kept models from such sizes. So a model's
own code may cut its hidden size by TP and drop the rest, as Kimi-K3's does, and nobody has noticed.
"""

from typing import Any

from moepad.shared import admission, fix_log
from moepad.shared.architectures import hidden_size_misfit
from moepad.shared.fix import ModelBuild, Stage, Step
from moepad.shared.state import state_of


def _needed_fix(model: Any) -> str:
    """The first that has changed a layer which stock vLLM could not run."""
    holders = (getattr(each, "moe_config", each) for each in model.modules())
    states = (state_of(each) for each in holders)
    return next((s.resharded_by for s in states if s.resharded_by and not s.for_speed), "")


def _check(build: ModelBuild) -> None:
    from vllm.distributed import get_tensor_model_parallel_world_size

    if admission.admitted_by(build.model_config) or not (fix_id := _needed_fix(build.model)):
        return
    config, ranks = build.config.model_config, get_tensor_model_parallel_world_size()
    if reason := hidden_size_misfit(config.architecture, config.get_hidden_size(), ranks):
        raise fix_log.RefusedError(
            f"moepad: {fix_id}: stock vLLM cannot run this model at TP{ranks}, and it is not "
            f"padded, since {reason}. {admission.how_to_admit(build.config)}. Or use a "
            f"--tensor-parallel-size that divides the hidden size. To use {ranks} GPUs, try "
            f"--data-parallel-size {ranks} or --pipeline-parallel-size {ranks} in its place."
        )


STEP = Step(Stage.CHECK, _check)
