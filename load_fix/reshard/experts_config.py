"""Keeps the checkpoint's intermediate size, where a model or we hand vLLM's config another."""

from contextlib import suppress
from typing import Any

from moepad.shared import fix_log
from moepad.shared.fix import Function, Patch
from moepad.shared.layers import FUSED_MOE, engine_setting
from moepad.shared.padding import round_up
from moepad.shared.plan import ALIGN_SHARDS
from moepad.shared.protocols import MoEConfig
from moepad.shared.state import remember, state_of


def _note_checkpoint_size(config: MoEConfig) -> None:
    """Kimi-K3 asks for at least 256 columns a TP rank. Through 0.34 it tells the layer its true
    size only once that is built, and then forgets DP."""
    with suppress(AttributeError, TypeError):  # no model, or one without these fields
        text = engine_setting("model_config.hf_text_config")
        floor = getattr(text, "min_moe_intermediate_per_partition", 256)
        asked = floor * engine_setting("parallel_config.tensor_parallel_size")
        size = text.moe_intermediate_size
        if text.model_type.startswith("kimi") and size < config.intermediate_size == asked:
            remember(config, state_of(config)._replace(checkpoint_size=size))


def _round_to_ranks(config: MoEConfig) -> None:
    """vLLM asserts that the ranks divide the size, before there is a layer to plan for."""
    asked, state = config.intermediate_size, state_of(config)
    if asked % config.tp_size:
        fix_log.commit(ALIGN_SHARDS)
        remember(config, state._replace(checkpoint_size=state.checkpoint_size or asked))
        config.intermediate_size = round_up(asked, config.tp_size)


def _wrap_config(original: Function) -> Function:
    def post_init(config: MoEConfig, *args: Any, **kwargs: Any) -> None:
        _note_checkpoint_size(config)
        if fix_log.is_patched(ALIGN_SHARDS):
            fix_log.decide(ALIGN_SHARDS, _round_to_ranks, config)
        original(config, *args, **kwargs)

    return post_init


PATCHES = (Patch(f"{FUSED_MOE}.config", "FusedMoEConfig.__post_init__", _wrap_config),)
