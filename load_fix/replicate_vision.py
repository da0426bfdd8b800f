"""replicate-vision: vLLM's own `--mm-encoder-tp-mode data`, for a tower that TP cannot cut."""

import inspect
from typing import Any

from moepad.load_fix.reshard import finished, head_counts
from moepad.shared import fix_log
from moepad.shared.architectures import tower_misfit
from moepad.shared.fix import Fix, Function, Patch
from moepad.shared.plan import REPLICATE_VISION
from moepad.shared.signs import Layer, cut_in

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
    def try_verify_and_update_config(config: Any) -> Any:
        fix_log.decide(REPLICATE_VISION, _replicate, config)
        return original(config)

    return try_verify_and_update_config


def _wrap_initialize(original: Function) -> Function:
    def initialize_model(vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        model = original(vllm_config, *args, **kwargs)
        reason = vars(vllm_config.model_config.hf_config).get(_REASON)
        if reason and getattr(model, "use_data_parallel", False):
            effect = f"{reason}, so each rank holds all of it (--mm-encoder-tp-mode data)"
            fix_log.took_effect(REPLICATE_VISION, "vision tower", effect)
        return model

    return initialize_model


FIX = Fix(
    id=REPLICATE_VISION,
    symptom="TP does not divide the heads of a MoE model's vision tower: `12 is not "
    "divisible by 8`",
    upstream="https://github.com/vllm-project/vllm/issues/24004",
    retirement="vLLM replicates such a tower by itself, as it does Kimi-K2.5's",
    signs=cut_in(Layer.VISION),
    patches=(
        Patch(
            head_counts.CONFIG, "VllmConfig.try_verify_and_update_config", _wrap_update, ("self",)
        ),
        Patch(finished.UTILS, "initialize_model", _wrap_initialize, ("vllm_config",)),
    ),
)
