"""Gives the verdict once a model is built and before its weights are read, and enforces it."""

from contextlib import suppress
from typing import Any, NoReturn

from moepad.guard import failures, verdict
from moepad.shared import building, fix_log
from moepad.shared.fix import Fault, Function, ModelBuild, Patch, Stage, Step
from moepad.shared.judgement import BROKEN, NOT_RUN, OFF, UNKNOWN, Judgement
from moepad.shared.layers import WORKER, layer_padding, routed_layers
from moepad.shared.padded_heads import plans_of
from moepad.shared.registry import FIX_IDS
from moepad.shared.settings import GUARD, STRICT, Guard, Settings
from moepad.shared.text import one_line


def _safely(question: Function, *args: Any) -> Judgement:
    try:
        judgement: Judgement = question(*args)
    except Exception as error:
        fix_log.logger.debug("moepad: the guard failed", exc_info=True)
        return Judgement(UNKNOWN, f"could not tell: {one_line(repr(error))[:300]}")
    return judgement


def _speaks_for_the_engine() -> bool:
    from vllm import distributed

    try:
        groups = (distributed.get_tp_group, distributed.get_pp_group, distributed.get_pcp_group)
        return not any(group().rank_in_group for group in groups)
    except (AssertionError, AttributeError):
        return True


def _log(judgement: Judgement) -> None:
    """One rank logs for all. A fault may lie in another's share alone, so each logs that."""
    log = fix_log.logger
    if judgement.verdict == BROKEN:
        log.error("moepad: guard: %s", judgement.words)
    elif _speaks_for_the_engine():
        level = log.warning if judgement.verdict == UNKNOWN else log.info
        level("moepad: guard: %s", judgement.words)


def _refuse(words: str) -> NoReturn:
    raise fix_log.RefusedError(f"moepad: guard: {words}")


def enforce(judgement: Judgement) -> None:
    if judgement.fatal:
        _refuse(judgement.words)
    if judgement.verdict in (BROKEN, UNKNOWN) and Settings.from_env().strict:
        _refuse(f"{judgement.words.rstrip('.')}. Refused, because {STRICT}=1.")


def announce(judgement: Judgement) -> None:
    engine = fix_log.engine
    engine.judgements.append(judgement)
    engine.guard.verdict, engine.guard.findings = judgement.verdict, list(judgement.findings)
    fix_log.changed()
    _log(judgement)


def _is_draft(build: ModelBuild) -> bool:
    has_draft = getattr(build.config, "speculative_config", None) is not None
    return has_draft and fix_log.engine.guard.verdict != NOT_RUN


def _before(build: ModelBuild) -> None:
    """The proof runs here, while the GPU is still empty."""
    engine, mode = fix_log.engine, Settings.from_env().guard
    if engine.refusal and mode is not Guard.OFF:  # a loader has caught it, and builds again
        raise fix_log.RefusedError(engine.refusal)
    encoder_only = getattr(build.model_config.multimodal_config, "mm_encoder_only", False)
    is_measured = build.model_config.is_moe or plans_of(build.model_config)
    if mode is Guard.PROVE and is_measured and not (encoder_only or _is_draft(build)):
        from moepad.guard import proof

        found = _safely(proof.judge, build.config)
        engine.guard.proof = found.verdict
        fix_log.changed()
        _log(found)
        enforce(found)


def _failed(build: ModelBuild) -> None:
    """Says so if a fix that is off would have mended vLLM's error."""
    if isinstance(build.error, fix_log.RefusedError):
        fix_log.engine.refusal = str(build.error)
    elif build.error and Settings.from_env().guard is not Guard.OFF:
        faults = (
            verdict.Found(failures.fix_for(name), Fault("vLLM stops at it", finding=name))
            for name in failures.shown_by(build.error)
        )
        if left := [each for each in faults if each.fix_id and each.is_left]:
            announce(verdict.broken(left)._replace(fatal=False))  # vLLM's own error follows


def _judge(build: ModelBuild) -> None:
    """A draft model adds a line only if it is broken."""
    engine, is_draft = fix_log.engine, _is_draft(build)
    if not is_draft:
        engine.dummy_weights = build.config.load_config.load_format == "dummy"
    if Settings.from_env().guard is Guard.OFF:
        if not is_draft:
            announce(Judgement(OFF, f"no verdict, since {GUARD}=off"))
        return
    found = list(verdict.find(build))
    for each in found:
        if each.fault.on_reload:
            engine.on_reload[each.fix_id] = each.fault
        elif each.fix_id and not each.is_left:
            engine.fixes[each.fix_id].needed_for = each.fault
    judgement = _safely(verdict.judge, build, found)
    if is_draft:
        if judgement.verdict != BROKEN:
            return
        judgement = judgement._replace(words=f"the draft model: {judgement.words}")
    announce(judgement)
    enforce(judgement)


def _count_padding(model: Any) -> None:
    for layer in routed_layers(model):
        padding = layer_padding(layer.moe_config, layer)
        hidden, width = padding.hidden, padding.intermediate
        used = hidden.live * width.live / (hidden.allocated * width.allocated)
        held = sum(each.nbytes for each in layer.parameters(recurse=False) if each.ndim > 2)
        fix_log.engine.padding_bytes[f"{id(model)}/{layer.layer_name}"] = round(held * (1 - used))
    fix_log.changed()


def _wrap_process(original: Function) -> Function:
    """A model that was built in another way is judged here, with its weights still unconverted."""

    def process_weights_after_loading(model: Any, *args: Any, **kwargs: Any) -> Any:
        from vllm.config import get_current_vllm_config_or_none

        config = get_current_vllm_config_or_none()
        unjudged = fix_log.engine.guard.verdict == NOT_RUN
        if config and unjudged and Settings.from_env().guard is not Guard.OFF:
            _judge(building.built(config, config.model_config, model))
        # Before: a backend may move the weights out of the layer's parameters.
        with suppress(Exception):  # a figure for the metrics must never stop a load
            _count_padding(model)
        return original(model, *args, **kwargs)

    return process_weights_after_loading


def _unseen(is_moe: bool) -> Judgement:
    """The judgement of a model that was loaded past both places where the guard looks."""
    if not is_moe:
        return verdict.NO_EXPERTS
    words = "vLLM loaded the model without showing it to the guard"
    disabled = Settings.from_env().disabled
    idle = [name for name in FIX_IDS if name not in disabled and not fix_log.is_installed(name)]
    if not idle:
        return Judgement(UNKNOWN, f"could not tell: {words}")
    return verdict.broken([verdict.Found(name, Fault(words, certain=False)) for name in idle])


def _wrap_load(original: Function) -> Function:
    def load_model(worker: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(worker, *args, **kwargs)
        if refusal := fix_log.engine.refusal:  # some code on the way has caught it
            raise fix_log.RefusedError(refusal)
        if fix_log.engine.guard.verdict == NOT_RUN and Settings.from_env().guard is not Guard.OFF:
            announce(judgement := _unseen(worker.vllm_config.model_config.is_moe))
            enforce(judgement)
        return result

    return load_model


STEPS = (Step(Stage.BEFORE, _before), Step(Stage.FAILED, _failed), Step(Stage.JUDGE, _judge))
LATER = (
    Patch(building.UTILS, "process_weights_after_loading", _wrap_process, ("model",)),
    Patch(WORKER, "Worker.load_model", _wrap_load),
)
"""Each stands in for what comes before it, so each is installed by itself."""
