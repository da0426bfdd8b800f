"""The matrix's cases, on the lane that --lane names."""

import pytest

from moepad.harness import environment
from moepad.harness.results import FAILED, Outcome
from moepad.matrix import runner
from moepad.matrix.cases import BY_ID, CASES, select
from moepad.matrix.serving import server_case, trained
from moepad.matrix.serving.completions import Completion
from moepad.shared.registry import FIX_IDS, RETIRED_IDS
from moepad.shared.settings import DISABLE

# Stock 0.32.0 has every fault but these, so no other case may pass by finding nothing wrong.
RIGHT_ON_0_32 = {"gpt-oss-lora-tp8": "unchanged"}
RIGHT_ON_0_32 |= dict.fromkeys(("align-bf16-trtllm", "align-bf16-aiter"), "fixed upstream")


@pytest.fixture(scope="module")
def results(request, lane_host, run_cases):
    """The selected layer cases, run side by side."""
    cases = [
        item.callspec.params["case"]
        for item in request.session.items
        if item.originalname == "test_case" and not item.callspec.params["case"].server
    ]
    repeat = request.config.getoption("--repeat")
    return {result.id: result for result in run_cases(lane_host, cases, repeat)}


@pytest.mark.parametrize("case", select(servers=True), ids=lambda case: case.id)
def test_case(case, results, lane_host, request, record_property):
    result = server_case.run_case(lane_host, case) if case.server else results[case.id]
    vars(request.config).setdefault("cases_ran", []).append(result.ran)
    record_property("lane", lane_host.lane.name)
    record_property("stand_ins", "; ".join(result.stand_ins))
    if not result.ran:
        pytest.skip(f"{result.verdict}: {result.reason}")
    assert result.verdict != FAILED, f"{result.reason}\n{result.log}"
    assert bool(result.stand_ins) != lane_host.lane.real
    # The guard finds the first in a compiled model, and the others when those weights come.
    later = case.part == "all-reduce" or case.reload or case.saved
    if result.verdict == "mended" and result.stock.stage != "build" and not (later or case.server):
        assert result.stock.guard_findings, "with the fix off, the guard would call this clean"
    if not lane_host.lane.real and environment.installed("vllm") == "0.32.0":
        expected = "fixed upstream" if case.fix == "gate-up-padding" else "mended"
        assert result.verdict == (
            "unchanged"
            if case.control or case.harmless_pad
            else RIGHT_ON_0_32.get(case.id, expected)
        )
        if case.repeated:
            assert result.stock.nan_runs == result.stock.runs > 1
            assert (result.stock.nan_tokens, result.fixed.nan_runs) == ([1, 64], 0)


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=pytest.mark.fault(c.id), id=c.id) for c in select() if c.probe]
)
def test_a_case_fails_with_only_its_own_fix_off(case, cpu_host):
    fix_id = case.fix
    result = runner.run_case(cpu_host, case, env={DISABLE: fix_id})
    assert result.verdict == FAILED
    assert DISABLE in result.reason


@pytest.mark.parametrize("fix_id", FIX_IDS)
def test_every_fix_has_a_probe_for_status(fix_id):
    assert any(case.probe and case.faults for case in CASES if case.fix == fix_id)


def test_a_case_that_downloads_runs_only_by_name():
    trained = [case for case in CASES if case.trained]
    assert select([case.id for case in trained]) == trained != []
    assert not any(case.trained for case in select(FIX_IDS, servers=True) + select(servers=True))


@pytest.mark.parametrize(
    ("updated", "reloaded", "kind"),
    [(-2.0, -1.0, "ok"), (-1.0, -1.0, "wrong"), (-2.0, -2.0, "wrong")],
)
def test_a_trained_model_is_wrong_if_its_update_or_reload_was_lost(updated, reloaded, kind):
    logprobs = {"load": -1.0, trained.SPARSE: updated, "reload": reloaded}
    stages = {stage: [Completion([1, 2], [value], "")] for stage, value in logprobs.items()}
    trained.score(stages, {False: [[-1.02]] * 3, True: [[-2.02]] * 3}, found := Outcome("ok", ""))
    assert found.kind == kind


def test_case_ids_are_unique_and_name_real_fixes():
    assert len(BY_ID) == len(CASES)
    assert {case.fix for case in CASES} == {*FIX_IDS, *RETIRED_IDS}


def test_the_block_fp8_case_needs_no_padded_heads(in_turn):
    """With LoRA that would be refused, and this case runs only on a GPU."""
    assert in_turn("rank_guard:padded_heads_of", BY_ID["align-fp8-block-640-tp8"]) == []
