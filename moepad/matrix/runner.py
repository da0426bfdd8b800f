"""Runs cases: the reference, stock vLLM, and vLLM with the plugin."""

import hashlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Any

from moepad.harness.compat import A4W4_VARIABLE
from moepad.harness.lanes import Lane
from moepad.harness.process.groups import Group, RankResult
from moepad.harness.process.host import STOCK, Host
from moepad.harness.results import FAILED, CaseResult, Outcome
from moepad.harness.spec import Case
from moepad.matrix import compare, verdict
from moepad.matrix.job import BEFORE_RELOAD, Job, Observation, Output
from moepad.shared.settings import AITER_SCOPE, DISABLE

OBSERVE = "moepad.matrix.worker.observe:observe"
AITER_ON = {"VLLM_ROCM_USE_AITER": "1", "VLLM_ROCM_USE_AITER_MOE": "1"}


def default_deadline(lane: Lane) -> float:
    """A vendor's kernels may be compiled or fetched on first use."""
    return 3600 if lane.real else 600 if lane.gpus else 300


def make_job(case: Case, lane: Lane, repeat: int | None = None) -> Job:
    runs = repeat or (20 if lane.real else 2)
    return Job(lane.sized(case), lane, runs if case.repeated else 1, in_turn=lane.in_turn(case))


def case_environment(case: Case) -> dict[str, str]:
    """The user's settings apply, but for the scope and the opt-in: each case sets what it tests."""
    aiter = AITER_ON if case.vendor == "amd" else {}
    opt_in = {A4W4_VARIABLE: "0"} if A4W4_VARIABLE in os.environ else {}
    return {AITER_SCOPE: "all", **aiter, **opt_in, **case.env}


def job_group(
    job: Job, env: Mapping[str, str], deadline: float | None = None, function: str = OBSERVE
) -> Group:
    seconds = deadline or default_deadline(job.lane)
    variables = {**case_environment(job.case), **env}
    if job.case.without:
        variables[DISABLE] = ",".join(
            [variables.get(DISABLE, os.environ.get(DISABLE, "")), *job.case.without]
        )
    return Group(function, (job,), job.processes, variables, seconds)


def observations(results: Sequence[RankResult]) -> list[Observation]:
    return [r.value for r in sorted(results, key=lambda result: result.rank) if r.value]


def outputs(results: Sequence[RankResult]) -> list[Output]:
    return [output for seen in observations(results) for output in seen.outputs]


def outcome(job: Job, results: Sequence[RankResult], expected: Mapping[Any, Any]) -> Outcome:
    values = outputs(results)
    if failed := next((result for result in results if result.error), None):
        stage = failed.value.stage if failed.value else "unknown"
        detail = f"rank {failed.rank}: {failed.error}"
        found = Outcome("error", detail, stage=stage, log=failed.log[-6000:])
    else:
        found = compare.judge(values, expected, compare.tolerance(job))
        found.digest = hashlib.sha256(b"".join(map(compare.digest, values))).hexdigest()
    before, after = (
        [v for v in values if v.mode == mode] for mode in (BEFORE_RELOAD, job.modes[0])
    )
    # Real kernels add with atomics, so even two equal runs differ in their last bits.
    if found.kind == "ok" and before and not job.lane.real and not compare.identical(before, after):
        found.kind, found.detail = "wrong", "the reload changed the output"
    for seen in observations(results):
        found.kernel = seen.kernel or found.kernel
        found.pads = sorted({*found.pads, *seen.pads})
        found.hidden_rows = max(found.hidden_rows, seen.hidden_rows)
        found.weights_digest += seen.weights_digest
        found.add_status(seen.status)
        left = (name for judgement in seen.guard for name in judgement.findings)
        found.guard_findings = sorted({*found.guard_findings, *left})
    for name, tokens in sorted({k for seen in observations(results) for k in seen.aiter_kernels}):
        found.aiter_kernels.setdefault(name, []).append(tokens)
    return found


def reference(host: Host, job: Job, deadline: float | None = None) -> RankResult:
    seconds = deadline or default_deadline(job.lane)
    return host.run(Group("moepad.matrix.worker.observe:expected", (job,), deadline=seconds))[0]


def _no_stand_in(results: Sequence[RankResult]) -> str:
    return next((seen.no_stand_in for seen in observations(results) if seen.no_stand_in), "")


def run_case(
    host: Host,
    case: Case,
    repeat: int | None = None,
    deadline: float | None = None,
    env: Mapping[str, str] | None = None,
) -> CaseResult:
    """`env` is added on the fixed side."""
    if skip := host.lane.skip(case):
        return CaseResult(case.id, case.fix, *skip)
    job, start = make_job(case, host.lane, repeat), time.monotonic()
    expected = reference(host, job, deadline)
    if expected.error and (reason := _no_stand_in([expected])):
        return CaseResult(case.id, case.fix, "not run", reason)
    if expected.error:
        return CaseResult(case.id, case.fix, FAILED, f"the reference failed: {expected.error}")
    job = replace(job, expected=expected.value)
    stock_ranks = host.run(job_group(job, STOCK, deadline))
    if reason := next((s.unsupported for s in observations(stock_ranks) if s.unsupported), ""):
        return CaseResult(case.id, case.fix, "not applicable", reason)
    fixed_ranks = host.run(job_group(job, env or {}, deadline))
    if reason := _no_stand_in(fixed_ranks):
        return CaseResult(case.id, case.fix, "not run", reason)
    stock, fixed = (outcome(job, ranks, expected.value) for ranks in (stock_ranks, fixed_ranks))
    identical = compare.identical(outputs(stock_ranks), outputs(fixed_ranks))
    name, reason = verdict.decide(case, stock, fixed, identical or job.lane.real)
    refusals = (x.words for seen in observations(fixed_ranks) for x in seen.guard if x.fatal)
    if name != FAILED and (refusal := next(refusals, "")):
        name, reason = FAILED, f"the guard would refuse this layer, which is right: {refusal}"
    if name == "unchanged" and not reason:
        reason = "bit-identical" if identical else "no fix acted; the kernel's last bits vary"
    elif name == "unchanged" and case.harmless_pad and identical:
        reason += "; bit-identical"
    stand_ins = {name for seen in observations(fixed_ranks) for name in seen.stand_ins}
    seconds = round(time.monotonic() - start, 1)
    result = CaseResult(
        case.id, case.fix, name, reason, stock, fixed, list(job.modes), sorted(stand_ins), seconds
    )
    result.in_turn = job.in_turn
    return verdict.with_evidence(result, case)


def run_cases(
    host: Host, cases: Sequence[Case], repeat: int | None = None, deadline: float | None = None
) -> Iterator[CaseResult]:
    """Results in the order of `cases`, several cases at a time where the lane has room."""
    pool = ThreadPoolExecutor(host.lane.slots)
    try:
        yield from pool.map(lambda case: run_case(host, case, repeat, deadline), cases)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def as_they_finish(
    host: Host, cases: Sequence[Case], repeat: int | None = None, deadline: float | None = None
) -> Iterator[CaseResult]:
    """Results in the order in which they finish, so that none waits behind a case that hangs. An
    error is raised after the last one."""
    pool = ThreadPoolExecutor(host.lane.slots)
    try:
        running = [pool.submit(run_case, host, case, repeat, deadline) for case in cases]
        yield from (each.result() for each in as_completed(running) if not each.exception())
        for each in running:
            each.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
