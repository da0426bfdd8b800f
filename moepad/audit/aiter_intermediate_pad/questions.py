"""The two questions that decide whether `aiter-intermediate-pad` may go."""

from collections.abc import Mapping

from moepad.audit.aiter_intermediate_pad import pin as aiter_pin
from moepad.audit.aiter_intermediate_pad import trials
from moepad.audit.aiter_intermediate_pad.probe import Probe
from moepad.audit.checklist import Checklist, Item, Question, Result
from moepad.harness.results import CaseResult, Outcome
from moepad.shared.aiter_pad import declared_hidden_pad
from moepad.shared.padding import Extent

FIX_ID = "aiter-intermediate-pad"
_KINDS = {
    "w4a16": "W4A16 without bias",
    "w4a16-bias": "W4A16 with bias",
    "a4w4-dsv4-opt-in": "the A4W4_DSV4 opt-in",
    "w4a4": "W4A4 with SiLU",
    "w4a4-clamped-swiglu": "W4A4 with another activation",
}
_SITU, _GPT_OSS = "control-situ", "gpt-oss-aiter-tp1"
CASE_IDS = (*_KINDS, _SITU, _GPT_OSS)

Results = Mapping[str, CaseResult]


def _stock(result: CaseResult) -> Outcome | None:
    """Stock vLLM's side, if it got as far as AITER's op."""
    return result.stock if result.stock and result.stock.pads else None


def _sends_zero(result: CaseResult) -> Item:
    text = f"Stock vLLM declares 0 for {_KINDS[result.id]}"
    if not (stock := _stock(result)):
        return Item(result.id, text, "unknown", result.reason)
    pad = max(pad for _, pad in stock.pads)
    return Item(result.id, text, "fail" if pad else "pass", f"it declares {pad}")


def _covers_no_live_row(results: Results) -> Item:
    text = "Stock vLLM's pad covers no live row"
    stocks = {name: _stock(results[name]) for name in CASE_IDS if results[name].ran}
    hiding = [f"{s.hidden_rows} in {name}" for name, s in stocks.items() if s and s.hidden_rows]
    if hiding:
        return Item("live-rows", text, "fail", f"live rows hidden: {', '.join(hiding)}")
    if missing := [name for name, stock in stocks.items() if not stock]:
        return Item("live-rows", text, "unknown", f"no pad seen in {', '.join(missing)}")
    return Item("live-rows", text, "pass", f"none in {len(stocks)} kinds of layer")


def _rest_is_unchanged(results: Results) -> Item:
    text = "SITU and hidden_pad are unchanged"
    situ, gpt_oss = results[_SITU], results[_GPT_OSS]
    stock, fixed = _stock(gpt_oss), gpt_oss.fixed
    if not (stock and fixed and fixed.pads) or (situ.ran and not _stock(situ)):
        return Item("unchanged", text, "unknown", gpt_oss.reason or situ.reason)
    hidden = {pad for pad, _ in (*stock.pads, *fixed.pads)}
    same = hidden == {declared_hidden_pad(Extent(2880, 2880, 3072))}
    evidence = f"gpt-oss declares hidden_pad {sorted(hidden)} stock and fixed; "
    if situ_stock := _stock(situ):
        pad = min(pad for _, pad in situ_stock.pads)
        same = same and pad > 0 and situ.verdict == "unchanged"
        evidence += f"SITU declares {pad} and is {situ.verdict}"
    else:
        evidence += situ.reason
    result: Result = "pass" if same else "fail"
    return Item("unchanged", text, result, evidence)


def checklist(results: Results, probe: Probe, baseline: Probe | None, pin: str | None) -> Checklist:
    kinds = [_sends_zero(results[name]) for name in _KINDS if results[name].ran]
    items = [
        aiter_pin.identify(),
        *([aiter_pin.compare_pin(pin, probe.aiter)] if pin else []),
        *trials.probe_items(probe, baseline),
        trials.baseline_item(probe, baseline),
        _covers_no_live_row(results),
        _rest_is_unchanged(results),
    ]
    return Checklist(
        FIX_ID,
        [
            Question("redundant", "Is the fix redundant?", kinds),
            Question("safe-to-revert", "May the pad be declared again?", items),
        ],
    )
