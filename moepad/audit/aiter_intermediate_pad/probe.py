"""Runs AITER on poisoned memory with the pad declared, and weighs the result against luck."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from moepad.audit.checklist import Item, Result
from moepad.matrix import environment, formats, runner
from moepad.matrix.cases import BY_ID, DEEPSEEK_V41
from moepad.matrix.process.host import Host
from moepad.shared.errors import BadInputError

LUCK = 0.01
REPORTED_RATE = 2 / 6
# One rank's share of the reported layer, so that one GPU is enough.
_REPORTED = BY_ID["v41-tp4-576-to-640"]
_CASE = replace(_REPORTED, tp=1, experts=replace(DEEPSEEK_V41, intermediate=576))


@dataclass(frozen=True)
class Probe:
    lane: str
    aiter: str | None
    runs: int
    nan_runs: int
    pad: int
    problem: str = ""
    """Anything wrong other than NaN."""

    @property
    def real(self) -> bool:
        return self.lane == "mi355x"


def failure_rate(baseline: Probe | None) -> float:
    """How often a faulty AITER fails a run: as reported, unless the baseline saw less."""
    if baseline and baseline.nan_runs:
        return min(REPORTED_RATE, baseline.nan_runs / baseline.runs)
    return REPORTED_RATE


def runs_needed(rate: float) -> int:
    return math.floor(math.log(LUCK) / math.log(1 - rate)) + 1


def run_probe(host: Host, runs: int, mended_stand_in: bool = False) -> Probe:
    job = runner.make_job(_CASE, host.lane, runs)
    job = replace(job, declare_pad=True, mended_aiter=mended_stand_in, eager_only=True)
    expected = runner.reference(host, job)
    aiter = environment.installed("amd-aiter")
    if expected.error:
        return Probe(host.lane.name, aiter, 0, 0, 0, expected.error)
    ranks = host.run(runner.job_group(replace(job, expected=expected.value), runner.STOCK))
    found = runner.outcome(job, ranks, expected.value)
    pad = min((pad for _, pad in found.pads), default=0)
    problem = found.detail if found.kind in ("error", "wrong") else ""
    return Probe(host.lane.name, aiter, found.runs, found.nan_runs, pad, problem)


def read_baseline(path: Path) -> Probe:
    """From `moepad revert-check --json`, or from the reported case in `moepad verify --json`."""
    data = formats.read_json(path)
    try:
        if "cases" in data:
            report = formats.read_report(path)
            stock = next(case.stock for case in report.cases if case.id == _REPORTED.id)
            if stock is None:
                raise StopIteration
            pad = min((pad for _, pad in stock.pads), default=0)
            probe = Probe(report.lane, report.versions["aiter"], stock.runs, stock.nan_runs, pad)
        else:
            probe = Probe(**data["probe"])
        if not 0 <= probe.nan_runs <= probe.runs:
            raise TypeError
    except (KeyError, TypeError, StopIteration):
        raise BadInputError(
            f"{path} holds no AITER probe. Make one on the known-bad AITER with "
            "`moepad revert-check aiter-intermediate-pad --json`."
        ) from None
    return probe


def probe_item(probe: Probe, baseline: Probe | None) -> Item:
    rate = failure_rate(baseline)
    evidence = f"NaN in {probe.nan_runs} of {probe.runs} runs with intermediate_pad={probe.pad}"
    result: Result = "unknown"
    if not probe.real:
        evidence = f"no gfx950 here, and a model of AITER proves nothing (it gave {evidence})"
    elif probe.nan_runs or (probe.problem and probe.runs):
        result, evidence = "fail", probe.problem or evidence
    elif probe.problem or not probe.pad:
        evidence = probe.problem or "no pad reached AITER"
    elif probe.runs < runs_needed(rate):
        evidence += f"; luck needs --repeat {runs_needed(rate)} to fall under {LUCK:.0%}"
    else:
        result = "pass"
        evidence += f"; luck would do that {(1 - rate) ** probe.runs:.2%} of the time"
    return Item("probe", "On gfx950, AITER is clean with the pad declared", result, evidence)


def baseline_item(probe: Probe, baseline: Probe | None) -> Item:
    text = "The probe fails on a known-bad AITER"
    if baseline is None:
        return Item("baseline", text, "unknown", "no --baseline was given")
    if not baseline.real:
        return Item("baseline", text, "unknown", "the baseline ran on a stand-in, not on gfx950")
    evidence = f"amd-aiter {baseline.aiter}: NaN in {baseline.nan_runs} of {baseline.runs} runs"
    if baseline.nan_runs and baseline.aiter == probe.aiter:
        return Item("baseline", text, "fail", f"{evidence}, and that is the installed AITER")
    return Item("baseline", text, "pass" if baseline.nan_runs else "fail", evidence)
