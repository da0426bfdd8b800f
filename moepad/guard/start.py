"""The verdict, given once a model is built and before any of its weights is read."""

import functools
import inspect
from contextlib import suppress
from typing import Any

from moepad.guard.judgement import BROKEN, DENSE, OFF, UNKNOWN, Judgement
from moepad.shared import fix_log
from moepad.shared.fix import Function, Patch
from moepad.shared.layers import layer_padding, routed_layers
from moepad.shared.settings import GUARD, STRICT, Guard, Settings
from moepad.shared.text import one_line

_UTILS = "vllm.model_executor.model_loader.utils"
announced: list[Judgement] = []
"""By the rules, in this process."""


def _safely(question: Function, *args: Any) -> Judgement:
    try:
        judgement: Judgement = question(*args)
    except Exception as error:  # the guard's own failure must never stop a server
        fix_log.logger.debug("moepad: the guard failed", exc_info=True)
        return Judgement(UNKNOWN, f"could not tell: {one_line(repr(error))[:300]}")
    return judgement


def _by_rules(config: Any, model_config: Any, model: Any) -> Judgement:
    if Settings.from_env().guard is Guard.OFF:
        return Judgement(OFF, f"no verdict, since {GUARD}=off")
    layers = [] if model is None else list(routed_layers(model))
    if not layers and not _loads_experts(model_config):
        return Judgement(DENSE, "no MoE layers to load")
    from moepad.guard import rules

    return rules.judge(config, model_config, model, layers)


def _loads_experts(model_config: Any) -> bool:
    encoder_only = getattr(model_config.multimodal_config, "mm_encoder_only", False)
    return bool(model_config.is_moe) and not encoder_only


def _by_proof(config: Any) -> Judgement:
    if not _loads_experts(config.model_config):
        return Judgement("not-run", "")
    from moepad.guard import proof

    return proof.judge(config)


def _speaks_for_the_engine() -> bool:
    from vllm import distributed

    try:
        groups = (distributed.get_tp_group, distributed.get_pp_group, distributed.get_pcp_group)
        return not any(group().rank_in_group for group in groups)
    except (AssertionError, AttributeError):
        return True


def _announce(rules: Judgement, proof: Judgement | None, is_draft: bool) -> None:
    """A draft model adds a line only if it is broken."""
    if is_draft and rules.verdict != BROKEN:
        return
    announced.append(rules._replace(words="the draft model: " * is_draft + rules.words))
    fix_log.guard.update(verdict=rules.verdict, findings=list(rules.findings))
    if proof:
        fix_log.guard["proof"] = proof.verdict
    fix_log.changed()
    said = [each for each in (rules, proof) if each and each.words]
    if _speaks_for_the_engine():
        verdicts, log = {each.verdict for each in said}, fix_log.logger
        level = (
            log.error if BROKEN in verdicts else log.warning if UNKNOWN in verdicts else log.info
        )
        words = "; ".join(each.words for each in said)
        level("moepad: guard: %s%s", "the draft model: " * is_draft, words)


def _enforce(*judgements: Judgement | None) -> None:
    for each in filter(None, judgements):
        if each.fatal:
            raise fix_log.RefusedError(
                f"moepad: guard: {each.words}. Refused, because {GUARD}=prove."
            )
        if each.verdict == BROKEN and Settings.from_env().strict:
            raise fix_log.RefusedError(f"moepad: guard: {each.words}. Refused, because {STRICT}=1.")


def _wrap_initialize(original: Function) -> Function:
    signature = inspect.signature(original)
    under_way: list[object] = []

    def guarded(config: Any, model_config: Any, build: Function) -> Any:
        speculative = getattr(config, "speculative_config", None)
        is_draft = speculative is not None and fix_log.guard["verdict"] != "not-run"
        wants_proof = Settings.from_env().guard is Guard.PROVE and not is_draft
        proof = _safely(_by_proof, config) if wants_proof else None  # while the GPU is still empty
        try:
            model = build()
        except Exception:
            _announce(_safely(_by_rules, config, model_config, None), proof, is_draft)
            raise
        rules = _safely(_by_rules, config, model_config, model)
        _announce(rules, proof, is_draft)
        _enforce(proof, rules)
        return model

    def initialize_model(*args: Any, **kwargs: Any) -> Any:
        build = functools.partial(original, *args, **kwargs)
        if under_way:  # a multimodal model builds its language model in the same way
            return build()
        given = signature.bind(*args, **kwargs).arguments
        config = given["vllm_config"]
        under_way.append(config)
        try:
            return guarded(config, given.get("model_config") or config.model_config, build)
        finally:
            under_way.clear()

    return initialize_model


def _count_padding(model: Any) -> None:
    for layer in routed_layers(model):
        padding = layer_padding(layer.moe_config, layer)
        hidden, width = padding.hidden, padding.intermediate
        used = hidden.live * width.live / (hidden.allocated * width.allocated)
        held = sum(each.nbytes for each in layer.parameters(recurse=False) if each.ndim > 2)
        fix_log.padding_bytes[f"{id(model)}/{layer.layer_name}"] = round(held * (1 - used))
    fix_log.changed()


def _wrap_process(original: Function) -> Function:
    def process_weights_after_loading(model: Any, *args: Any, **kwargs: Any) -> Any:
        # Before: a backend may move the weights out of the layer's parameters.
        with suppress(Exception):  # a figure for the metrics must never stop a load
            _count_padding(model)
        return original(model, *args, **kwargs)

    return process_weights_after_loading


PATCHES = (
    Patch(_UTILS, "initialize_model", _wrap_initialize, ("vllm_config",)),
    Patch(_UTILS, "process_weights_after_loading", _wrap_process, ("model",), optional=True),
)
