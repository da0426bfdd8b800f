"""Runs AITER on poisoned memory with the pad declared: as it is tuned, then on each faulty kernel.

The tuned table alone would not do. A retuned AITER gives no NaN until its next table.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moepad.harness import aiter_tuning, environment, report_formats
from moepad.harness.process.host import STOCK, Host
from moepad.harness.results import Outcome
from moepad.matrix import runner
from moepad.matrix.cases import BY_ID, DEEPSEEK_V41
from moepad.shared.errors import BadInputError

# One rank's share of the reported layer, so that one GPU is enough.
_REPORTED = BY_ID["v41-tp4-576-to-640"]
_CASE = replace(_REPORTED, tp=1, experts=replace(DEEPSEEK_V41, intermediate=576))


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The runs with one tuned table."""

    runs: int
    nan_runs: int
    pad: int
    problem: str = ""
    """Anything wrong other than NaN."""
    nan_tokens: list[int] = field(default_factory=list)
    kernels: dict[str, list[int]] = field(default_factory=dict)
    """Each kernel that AITER launched, and at which batch sizes."""

    def __post_init__(self) -> None:
        if not 0 <= self.nan_runs <= self.runs:
            raise ValueError(f"NaN in {self.nan_runs} of {self.runs} runs")
        if not all(isinstance(tokens, list) for tokens in self.kernels.values()):
            raise TypeError("a kernel has no list of batch sizes")


@dataclass(frozen=True, kw_only=True)
class Probe(Trial):
    """Its own counts are those of the installed table."""

    lane: str
    aiter: str | None
    pinned: dict[str, Trial] = field(default_factory=dict)
    """By the id of each of `aiter_tuning.FAULTY`. A report of `verify` has none."""

    @property
    def real(self) -> bool:
        return self.lane == "mi355x"


def _counts(found: Outcome) -> dict[str, Any]:
    return {
        "runs": found.runs,
        "nan_runs": found.nan_runs,
        "pad": min((pad for _, pad in found.pads), default=0),
        "problem": found.detail if found.kind in ("error", "wrong") else "",
        "nan_tokens": found.nan_tokens,
        "kernels": found.aiter_kernels,
    }


def run_probe(host: Host, runs: int, mended_stand_in: bool = False) -> Probe:
    job = runner.make_job(_CASE, host.lane, runs)
    job = replace(job, declare_pad=True, mended_aiter=mended_stand_in, eager_only=True)
    expected = runner.reference(host, job)

    def trial(env: Mapping[str, str]) -> dict[str, Any]:
        """Runs the probe in a new process, since AITER reads its table once."""
        if expected.error:
            return _counts(Outcome("error", expected.error))
        group = runner.job_group(replace(job, expected=expected.value), {**STOCK, **env})
        return _counts(runner.outcome(job, host.run(group), expected.value))

    # Other commands keep these from the stand-in. Here it takes the place of the installed AITER.
    names = (aiter_tuning.TABLE, aiter_tuning.BYPASS)
    own = {name: os.environ[name] for name in names if name in os.environ}
    pinned = {}
    for tuning in aiter_tuning.FAULTY:
        table = aiter_tuning.pin(host.folder / f"{tuning.id}.csv", job.case.experts, [tuning])
        pinned[tuning.id] = Trial(**trial(own | table))
    aiter = environment.installed("amd-aiter")
    return Probe(lane=host.lane.name, aiter=aiter, pinned=pinned, **trial(own))


def read_baseline(path: Path) -> Probe:
    """From `moepad revert-check --json`, or from the reported case in `moepad verify --json`."""
    data = report_formats.read_json(path)
    try:
        if "cases" not in data:
            pinned = {name: Trial(**one) for name, one in data["probe"].get("pinned", {}).items()}
            return Probe(**{**data["probe"], "pinned": pinned})
        report = report_formats.read_report(path)
        [stock] = [case.stock for case in report.cases if case.id == _REPORTED.id and case.stock]
        return Probe(lane=report.lane, aiter=report.versions["aiter"], **_counts(stock))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BadInputError(
            f"{path} holds no AITER probe. Make one on the known-bad AITER with "
            "`moepad revert-check aiter-intermediate-pad --json`."
        ) from None
