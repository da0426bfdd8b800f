"""From a case's two outcomes to its verdict."""

import re
from dataclasses import replace

from moepad.harness.aiter_tuning import COMMIT
from moepad.harness.results import FAILED, CaseResult, Outcome
from moepad.harness.spec import Case
from moepad.shared.settings import AITER_SCOPE

_AITER = (
    f"the kernels of AITER {COMMIT}, with a tuned table that gives DeepSeek-V4.1's decode "
    "sizes the faulty ones"
)
_AITER_WITH_BIAS = (
    f"the CK-Tile kernels of AITER {COMMIT}, which heed the declared pad and write every column. "
    "Its FlyDSL kernels ignore the pad of a layer with bias, as this one is"
)
_HINTS = {
    "disabled": "VLLM_MOEPAD_DISABLE turns the fix off",
    "not-loaded": "vLLM did not load the plugin; see `moepad status`",
    "unrecognised": "the fix does not recognise this vLLM; see `moepad status`",
}


def shows_fault(case: Case, stock: Outcome) -> bool:
    """Whether stock vLLM failed in the way that the case is about, not in some other."""
    if stock.kind == "error":
        symptom = {"build": "refusal", "load": "error", "process": "error", "run": "error"}
        return symptom.get(stock.stage) in case.faults and bool(re.search(case.error, stock.detail))
    control = case.control or case.harmless_pad
    return stock.kind in (case.faults or ("nan", "wrong")) and not control


def is_right(case: Case, fixed: Outcome) -> bool:
    if case.refused and fixed.kind == "error":
        return fixed.stage == "build" and f"moepad: {case.fix}" in fixed.detail
    return fixed.kind == "ok"


def _may_be_luck(case: Case, fixed: Outcome) -> bool:
    if case.server:  # its pads cannot be seen from outside
        return fixed.hooks.get(case.fix) != "installed"
    keeps_a_pad = case.experts.situ or AITER_SCOPE in case.env
    return not keeps_a_pad and any(pad for _, pad in fixed.pads)


def decide(case: Case, stock: Outcome, fixed: Outcome, same: bool) -> tuple[str, str]:
    """The verdict and its reason. `same` is whether the two sides' outputs are equal."""
    hint = _HINTS.get(fixed.hooks.get(case.fix, ""))
    if not is_right(case, fixed):
        return FAILED, f"with the plugin: {fixed.detail}" + (f" ({hint})" if hint else "")
    if stock.effects:
        return FAILED, "a fix acted although all were disabled"
    if stock.kind != "ok" and not shows_fault(case, stock):
        return FAILED, f"stock vLLM failed in a way that this case does not expect: {stock.detail}"
    if case.control:
        if fixed.effects:
            return FAILED, f"{', '.join(fixed.effects)} acted on a layer that needs no fix"
        if not same or stock.pads != fixed.pads:
            return FAILED, "the plugin changed a layer that needs no fix"
        return "unchanged", ""
    if case.harmless_pad:
        if not same:
            return FAILED, "the plugin changed the output of a layer that stock vLLM gets right"
        return "unchanged", "stock vLLM's pad does no harm on this layer"
    acted = case.fix in fixed.effects or fixed.kind == "error"
    if stock.kind != "ok":
        if not acted:
            return FAILED, f"stock vLLM fails, but it was not {case.fix} that mended it"
        return "mended", "refused before any weight is read" if fixed.kind == "error" else ""
    if fixed.kind == "error":
        return FAILED, "the plugin refused a layout that stock vLLM gets right"
    if acted:
        return "not reproduced", "the fix acted, but stock vLLM was right too"
    if case.vendor == "amd" and case.experts.encoding.values == "fp4" and _may_be_luck(case, fixed):
        return (
            FAILED,
            f"AITER may still get a pad, so a clean run is luck: {hint or 'no fix acted'}",
        )
    return ("fixed upstream", "") if case.faults else ("unchanged", "stock vLLM is right here")


def with_evidence(result: CaseResult, case: Case) -> CaseResult:
    """`result`, saying what computed it."""
    if not result.stand_ins:
        return replace(result, evidence="real")
    if case.backend != "aiter":
        return replace(result, evidence="stood in")
    biased = case.experts.quant == "gpt-oss"
    return replace(result, evidence="modelled", assumes=_AITER_WITH_BIAS if biased else _AITER)
