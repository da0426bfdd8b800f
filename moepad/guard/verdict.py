"""The verdict on a built model: the faults found, less the faults mended, are what is left."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from moepad.guard import hazards, unknowns
from moepad.shared import building, fix_log
from moepad.shared.fix import Fault, ModelBuild
from moepad.shared.judgement import BROKEN, CLEAN, DENSE, MENDED, UNKNOWN, Judgement
from moepad.shared.layers import backend_of, kind_of
from moepad.shared.registry import FIX_IDS, load_fix, plugin_name
from moepad.shared.settings import DISABLE, GUARD, Settings
from moepad.shared.text import one_line

NO_EXPERTS = Judgement(DENSE, "no MoE layers to load")


class Found(NamedTuple):
    fix_id: str
    """Empty for a hazard, which has no fix."""
    fault: Fault
    unread: bool = False
    """The fix could not tell whether the model has its fault."""

    @property
    def id(self) -> str:
        return self.fault.finding or self.fix_id

    @property
    def is_left(self) -> bool:
        return self.fault.missed or not fix_log.is_installed(self.fix_id)

    @property
    def has_consent(self) -> bool:
        disabled = Settings.from_env().disabled
        return self.fix_id in disabled if self.fix_id else disabled >= set(FIX_IDS)


def _cause(error: Exception) -> str:
    fix_log.logger.debug("moepad: the guard could not read the model", exc_info=True)
    return one_line(repr(error))[:200]


def find(build: ModelBuild) -> Iterator[Found]:
    """Every fix is asked, also one that vLLM did not load."""
    for fix_id in FIX_IDS:
        try:
            faults = dict.fromkeys(load_fix(fix_id).faults(build))
        except Exception as error:
            detail = f"{fix_id} cannot read this vLLM's model ({_cause(error)})"
            yield Found(fix_id, Fault(detail, certain=False), unread=True)
        else:
            yield from (Found(fix_id, fault) for fault in faults)
    for hazard in hazards.HAZARDS:
        try:
            faults = dict.fromkeys(filter(None, (hazard(build, each) for each in build.layers)))
        except Exception as error:
            yield Found("", Fault(f"a layer cannot be read ({_cause(error)})"), unread=True)
        else:
            yield from (Found("", fault) for fault in faults)


def _what_to_do(found: Found) -> str:
    fix_id, fault = found.fix_id, found.fault
    cure = f" {fault.cure}." if fault.cure else ""
    if not fix_id:
        return f"No fix mends that.{cure} {GUARD}=off starts the server regardless."
    record = fix_log.engine.fixes[fix_id]
    if found.has_consent:
        return f"{DISABLE} turns {fix_id} off.{cure}"
    if record.hook == "not-loaded":
        name = plugin_name(fix_id)
        if "VLLM_PLUGINS" in os.environ:
            return f"VLLM_PLUGINS leaves out {name}, which has {fix_id}: add it there, or unset it."
        return f"vLLM did not load {name}, which has {fix_id}: install its wheel again."
    why = record.problem or "it has not acted on this model"
    return f"{fix_id} is NOT applied: {why}. {fix_log.ways_round(fix_id, fault)}"


def broken(left: Sequence[Found], excused: bool = False) -> Judgement:
    """The judgement of a model in which these faults are left. They stop the engine, unless all
    have consent or are `excused`."""
    first_of_each = {each.id: each for each in reversed(left)}
    words = (
        f"{name}{'' if each.fault.certain else ' (possibly)'}: {each.fault.detail}. "
        + _what_to_do(each)
        for name, each in reversed(first_of_each.items())
    )
    fatal = not excused and not all(each.has_consent for each in left)
    return Judgement(BROKEN, f"BROKEN: {' '.join(words)}", tuple(reversed(first_of_each)), fatal)


def _subject(build: ModelBuild) -> str:
    parallel = build.config.parallel_config
    sizes = {
        "TP": parallel.tensor_parallel_size,
        "DP": parallel.data_parallel_size,
        "PP": parallel.pipeline_parallel_size,
    }
    layout = " x ".join(f"{name}{size}" for name, size in sizes.items() if size > 1) or "TP1"
    if parallel.enable_expert_parallel:
        layout += " + EP"
    name = build.model_config.hf_config.model_type
    with suppress(Exception):  # no layer, or one that cannot be read
        layer = build.layers[0]
        backend = backend_of(layer) or type(layer.quant_method).__name__
        return f"{name}, {kind_of(layer)}, {layout} on {backend}"
    return f"{name}, {layout}"


def _sound(found: Sequence[Found]) -> Judgement:
    certain, possible = (
        ", ".join(dict.fromkeys(each.id for each in found if each.fault.certain is wanted))
        for wanted in (True, False)
    )
    if certain:
        return Judgement(MENDED, f"stock vLLM has errors here, and the plugin mends all: {certain}")
    if possible:
        return Judgement(CLEAN, f"stock vLLM may be wrong here, which {possible} prevents")
    return Judgement(CLEAN, "no known padding error on stock vLLM")


def _loads_no_real_weights(build: ModelBuild) -> bool:
    """A fix that cannot mend such a start refuses the real weights, if they ever come."""
    return bool(build.config.load_config.load_format == "dummy")


def judge(build: ModelBuild, found: Sequence[Found]) -> Judgement:
    """The judgement of a first load. `found` is what `find` gave."""
    if getattr(build.model_config.multimodal_config, "mm_encoder_only", False):
        return NO_EXPERTS
    found = [each for each in found if not each.fault.on_reload]
    doubts = [each for each in found if each.unread and not (each.fix_id and each.is_left)]
    found = [each for each in found if each not in doubts]
    if left := [each for each in found if each.is_left]:
        deferred = all(fix_log.is_installed(each.fix_id) for each in left)
        result = broken(left, excused=deferred and _loads_no_real_weights(build))
    elif not (build.layers or build.model_config.is_moe or found):
        return NO_EXPERTS
    elif reasons := [*(each.fault.detail for each in doubts), *unknowns.of(build)]:
        mended = ", ".join(dict.fromkeys(each.id for each in found))
        known = f"The plugin mends {mended}" if mended else "No known error was found"
        reason = "; ".join(dict.fromkeys(reasons))
        result = Judgement(
            UNKNOWN, f"could not tell: {reason}. {known}; `moepad prove` measures it"
        )
    else:
        result = _sound(found)
    return result._replace(words=f"{_subject(build)}: {result.words}")


def judge_built(config: Any, model: Any) -> Judgement:
    """Judges a model, or a part of one, that its caller has built by itself. Nothing is logged or
    refused."""
    build = building.built(config, config.model_config, model)
    return judge(build, list(find(build)))
