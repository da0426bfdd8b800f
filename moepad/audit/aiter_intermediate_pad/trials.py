"""Weighs the probe's trials: did the kernel in question run, and could luck explain the result?"""

import math

from moepad.audit.aiter_intermediate_pad.probe import Probe, Trial
from moepad.audit.checklist import Item, Result
from moepad.harness.aiter_tuning import FAULTY, Tuning

LUCK = 0.01
REPORTED_RATE = 2 / 6
_NO_TRIAL = Trial(runs=0, nan_runs=0, pad=0)


def failure_rate(baseline: Probe | None) -> float:
    """How often a faulty AITER fails a run: as reported, unless the baseline saw less."""
    trials = (baseline, *baseline.pinned.values()) if baseline else ()
    return min([REPORTED_RATE, *(each.nan_runs / each.runs for each in trials if each.nan_runs)])


def runs_needed(rate: float) -> int:
    return math.floor(math.log(LUCK) / math.log(1 - rate)) + 1


def _sizes(tokens: list[int]) -> str:
    return "/".join(map(str, tokens))


def _launched(trial: Trial) -> str:
    names = [f"{name} at {_sizes(tokens)} tokens" for name, tokens in trial.kernels.items()]
    return f"AITER launched {', '.join(names)}" if names else "AITER named no kernel"


def _ran(tuning: Tuning, trial: Trial) -> bool:
    first, second = (set(trial.kernels.get(name, ())) for name in (tuning.stage1, tuning.stage2))
    return bool(first & second)


def _judge(trial: Trial, real: bool, rate: float) -> tuple[Result, str]:
    count = f"NaN in {trial.nan_runs} of {trial.runs} runs with intermediate_pad={trial.pad}"
    if trial.nan_tokens:
        count += f", at {_sizes(trial.nan_tokens)} tokens"
    if not real:
        gave = trial.problem or count
        return "unknown", f"no gfx950 here, and a model of AITER proves nothing (it gave {gave})"
    if trial.nan_runs or (trial.problem and trial.runs):
        return "fail", trial.problem or count
    if trial.problem or not trial.pad:
        return "unknown", trial.problem or "no pad reached AITER"
    if trial.runs < (needed := runs_needed(rate)):
        return "unknown", f"{count}; luck needs --repeat {needed} to fall under {LUCK:.0%}"
    return "pass", f"{count}; luck would do that {(1 - rate) ** trial.runs:.2%} of the time"


def probe_items(probe: Probe, baseline: Probe | None) -> list[Item]:
    rate = failure_rate(baseline)
    text = "On gfx950, AITER is clean with the pad declared, on {}"
    result, evidence = _judge(probe, probe.real, rate)
    evidence += f"; {_launched(probe)}"
    items = [Item("probe", text.format("its own table's kernels"), result, evidence)]
    for tuning in FAULTY:
        trial = probe.pinned.get(tuning.id, _NO_TRIAL)
        result, evidence = _judge(trial, probe.real, rate)
        if not _ran(tuning, trial):
            result = "unknown"
            evidence = f"cannot tell: the pinned {tuning.stage1} was not seen to run"
            evidence += f" ({trial.problem})" if trial.problem else ""
        evidence += f"; {_launched(trial)}"
        items.append(Item(f"probe-{tuning.id}", text.format(tuning.kind), result, evidence))
    return items


def baseline_item(probe: Probe, baseline: Probe | None) -> Item:
    text = "The probe fails on a known-bad AITER"
    if baseline is None:
        return Item("baseline", text, "unknown", "no --baseline was given")
    if not baseline.real:
        return Item("baseline", text, "unknown", "the baseline ran on a stand-in, not on gfx950")
    trials = {"its own table": baseline, **baseline.pinned}
    counts = (f"{each.nan_runs} of {each.runs} runs with {name}" for name, each in trials.items())
    evidence = f"amd-aiter {baseline.aiter}: NaN in {', '.join(counts)}"
    failed = any(each.nan_runs for each in trials.values())
    if failed and baseline.aiter == probe.aiter:
        return Item("baseline", text, "fail", f"{evidence}, and that is the installed AITER")
    pinned = [(each, baseline.pinned.get(each.id, _NO_TRIAL)) for each in FAULTY if baseline.pinned]
    if absent := [tuning.stage1 for tuning, trial in pinned if not _ran(tuning, trial)]:
        evidence += f"; cannot tell, since {' and '.join(absent)} was not seen to run"
        return Item("baseline", text, "unknown", evidence)
    shown = all(trial.nan_runs for _, trial in pinned) if pinned else failed
    return Item("baseline", text, "pass" if shown else "fail", evidence)
