"""replicate-vision: vLLM's own `--mm-encoder-tp-mode data`, for a tower that TP cannot cut."""

import inspect
from collections.abc import Iterator
from typing import Any

from moepad.load_fix.reshard import head_counts, own_mimo
from moepad.shared import fix_log
from moepad.shared.architectures import tower_misfit
from moepad.shared.fix import Fault, Fix, Function, ModelBuild, Patch, Stage, Step
from moepad.shared.plan import REPLICATE_VISION
from moepad.shared.signs import ModelPart, cut_in

_REASON = "moepad_replicated_tower"


def _copes() -> bool:
    from vllm.model_executor.models.vision import is_vit_use_data_parallel

    return "num_heads" in inspect.signature(is_vit_use_data_parallel).parameters


def _replicate(config: Any) -> None:
    model = config.model_config
    multimodal = model and model.multimodal_config
    if multimodal and multimodal.mm_encoder_tp_mode != "data":
        ranks = config.parallel_config.tensor_parallel_size
        outer = model.hf_config.to_dict()
        if tower_misfit(outer, ranks, False) and (reason := tower_misfit(outer, ranks, _copes())):
            multimodal.mm_encoder_tp_mode = "data"
            setattr(model.hf_config, _REASON, reason)


def _wrap_update(original: Function) -> Function:
    def try_verify_and_update_config(config: Any, *args: Any, **kwargs: Any) -> Any:
        fix_log.decide(REPLICATE_VISION, _replicate, config)
        return original(config, *args, **kwargs)

    return try_verify_and_update_config


def _why_replicated(build: ModelBuild) -> str:
    replicated = getattr(build.model, "use_data_parallel", True)  # Gemma-3 leaves it to its tower
    return vars(build.model_config.hf_config).get(_REASON, "") if replicated else ""


def _note(build: ModelBuild) -> None:
    if reason := _why_replicated(build):
        effect = f"{reason}, so each rank holds all of it (--mm-encoder-tp-mode data)"
        fix_log.took_effect(REPLICATE_VISION, "vision tower", effect)


def _faults(build: ModelBuild) -> Iterator[Fault]:
    """vLLM builds no tower that has it, and one that is replicated needs nothing more."""
    if fix_log.is_installed(REPLICATE_VISION) and (reason := _why_replicated(build)):
        yield Fault(reason, "Add --mm-encoder-tp-mode data")


FIX = Fix(
    id=REPLICATE_VISION,
    symptom="TP does not divide the heads of a vision tower: `... is not divisible by ...`",
    upstream="https://github.com/vllm-project/vllm/issues/24004",
    retirement="vLLM replicates such a tower by itself, as it does Kimi-K2.5's",
    signs=cut_in(ModelPart.VISION),
    patches=(
        Patch(
            head_counts.CONFIG, "VllmConfig.try_verify_and_update_config", _wrap_update, ("self",)
        ),
        own_mimo.TOWER_PATCH,
    ),
    faults=_faults,
    steps=(Step(Stage.MEND, _note),),
)
