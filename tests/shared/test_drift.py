"""A later vLLM changes what the fixes wrap. Each must still mend, or have the model refused."""

from dataclasses import replace

import pytest

from moepad.harness.lanes import CPU
from moepad.harness.process.groups import Group
from moepad.harness.results import UNKNOWN_VLLM
from moepad.matrix import runner, verdict
from moepad.matrix.cases import BY_ID, select
from moepad.shared.settings import GUARD

PROBES = {case.fix: case for case in reversed(select()) if case.probe}
CASES = [
    pytest.param(case, marks=pytest.mark.fault(case.id), id=fix)
    for fix, case in PROBES.items()
    if fix != "gate-up-padding"  # the pinned vLLM has upstream's fix
]
GUARDED = {GUARD: "rules"}


@pytest.fixture(scope="module")
def after_drift(cpu_host):
    """The outcome of a case's fixed side, and whether a server would have been refused."""
    references = {}

    def run(case, how):
        job = runner.make_job(case, CPU)
        if case.id not in references:
            references[case.id] = runner.reference(cpu_host, job).value
        job = replace(job, expected=references[case.id])
        env, arguments = runner.job_group(job, GUARDED).env, (job, how, f"{case.fix} {how}")
        ranks = cpu_host.run(Group("rank_drift:observe_after", arguments, job.processes, env))
        outcome = runner.outcome(job, ranks, job.expected)
        by_the_guard = any(x.fatal for seen in runner.observations(ranks) for x in seen.guard)
        by_vllm = outcome.stage == "build" and verdict.shows_fault(case, outcome)
        return outcome, by_the_guard or by_vllm or "RefusedError" in outcome.detail

    return run


@pytest.mark.parametrize("how", ["add a parameter", "reorder"])
@pytest.mark.parametrize("case", CASES)
def test_a_fix_does_not_mind_other_parameters(after_drift, case, how):
    outcome, refused = after_drift(case, how)
    assert (outcome.kind, refused) == ("ok", False), outcome.log or outcome.detail
    assert case.fix in outcome.effects


@pytest.mark.parametrize("how", ["rename a parameter", "rename a helper"])
@pytest.mark.parametrize("case", CASES)
def test_a_fix_mends_or_the_model_is_refused(after_drift, case, how):
    outcome, refused = after_drift(case, how)
    # This probe calls the fused norm itself, which the guard expects only of a compiled model.
    crashes = case.fix == "aiter-all-reduce" and outcome.kind == "error"
    assert outcome.kind == "ok" or refused or crashes, outcome.log or outcome.detail


@pytest.fixture(scope="module")
def edited_host(edited_vllm, make_host):
    """Edits to vLLM's files, for what is wrapped on an instance, and for a stand-in's target."""
    kernel = "model_executor/layers/fused_moe/modular_kernel.py"
    folder = edited_vllm(
        (
            kernel,
            "def _prepare(\n        self,\n",
            "def _prepare(\n        self,\n        added,\n",
        ),
        (kernel, "self._prepare(\n", "self._prepare(\n            None,\n"),
        ("**/*.py", "gptq_marlin_moe_repack", "repack_for_marlin"),
    )
    with make_host(CPU, folder) as host:
        yield host


@pytest.mark.fault("modular-without-dp")
def test_finalize_width_follows_a_parameter_that_has_moved(edited_host):
    assert runner.run_case(edited_host, BY_ID["modular-without-dp"]).verdict == "mended"


def test_a_missing_stand_in_costs_only_the_cases_that_need_it(edited_host):
    lacking, other = runner.run_cases(edited_host, [BY_ID["ct-int4-128"], BY_ID["split-352-tp2"]])
    assert (lacking.verdict, other.verdict) == ("not run", "mended")
    assert lacking.reason.startswith(UNKNOWN_VLLM) and "gptq_marlin_moe_repack" in lacking.reason
