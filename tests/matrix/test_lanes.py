"""The hardware lanes' decisions. Only the list of GPUs is made up; no kernel runs here."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from moepad.harness import environment, lanes
from moepad.harness.lanes import Lane
from moepad.harness.results import FAILED, CaseResult, LaneReport, Outcome
from moepad.matrix import compare, runner, verdict, verify
from moepad.matrix.cases import BY_ID, CASES
from moepad.shared.errors import UndeterminedError

B200, MI355X, H100 = ("B200", "sm_100"), ("MI355X", "gfx950"), ("H100", "sm_90")
NAN_CASE = BY_ID["v41-tp4-576-to-640"]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(gpus, *distributions):
        monkeypatch.setattr(lanes, "list_gpus", lambda: gpus)
        monkeypatch.setattr(environment, "require_flashinfer", lambda: None)
        monkeypatch.setattr(
            environment, "installed", {"torch": "2", **dict.fromkeys(distributions, "0.13")}.get
        )
        (tmp_path / "aiter.py").touch()
        monkeypatch.syspath_prepend(tmp_path)

    return set_up


@pytest.mark.parametrize(
    ("gpus", "name"), [([], "cpu"), ([H100], "native"), ([B200] * 8, "b200"), ([MI355X], "mi355x")]
)
def test_detection(machine, gpus, name):
    machine(gpus, "amd-aiter")
    lane = lanes.find_lane()
    assert (lane.name, lane.gpus) == (name, len(gpus))


@pytest.mark.parametrize(("gpus", "name"), [([], "gpu"), ([H100], "b200"), ([B200], "mi355x")])
def test_a_lane_without_its_hardware(machine, gpus, name):
    machine(gpus)
    with pytest.raises(UndeterminedError, match=f"the {name} lane needs"):
        lanes.find_lane(name)


def test_pypis_aiter_is_rejected_with_the_cure(machine):
    machine([MI355X], "aiter")
    with pytest.raises(UndeterminedError, match=r"not AMD's.*pip uninstall aiter"):
        lanes.find_lane()


@pytest.mark.skipif(bool(lanes.list_gpus()), reason="needs a machine without a GPU")
def test_both_entrances_exit_3_without_the_hardware(moepad):
    assert moepad("verify", "--lane", "b200").returncode == 3
    command = [sys.executable, "-m", "pytest", "--lane", "mi355x", "tests/matrix"]
    done = subprocess.run(command, capture_output=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 3


def test_what_a_hardware_lane_skips():
    one = Lane("mi355x", gpus=1)
    assert one.skip(BY_ID["gpt-oss-dp2-ep"])[0] == "not applicable"
    assert one.skip(NAN_CASE) is None and runner.make_job(NAN_CASE, one).in_turn
    assert not runner.make_job(NAN_CASE, Lane("mi355x", gpus=4)).in_turn
    server = BY_ID["serve-gpt-oss-aiter-tp2"]
    assert one.skip(server) == ("not run", "needs 2 GPUs; this machine has 1")
    assert one.skip(BY_ID["gpt-oss-aiter-tp1"]) is None


@pytest.mark.parametrize("name", ["b200", "mi355x"])
def test_hardware_lanes_run_full_sizes_in_every_mode_and_read_nothing_back(name):
    lane = Lane(name, gpus=8)
    jobs = [runner.make_job(case, lane) for case in CASES if not lane.skip(case)]
    assert all("graph" in job.modes and not job.reads_back for job in jobs)
    assert all("compiled" in job.modes for job in jobs if not job.in_turn and not job.case.lora)
    assert {"b200": 128, "mi355x": 384}[name] in {job.case.experts.count for job in jobs}
    job = runner.make_job(NAN_CASE, Lane("mi355x", gpus=8), repeat=7)
    assert (job.repeat, compare.tolerance(job)) == (7, compare.FP8_TOLERANCE)


@pytest.mark.parametrize(
    ("chip", "backends"), [("sm_80", {"auto", "marlin", "triton"}), ("gfx942", {"triton"})]
)
def test_the_native_lane_runs_the_kernels_that_vllm_ships_for_the_gpu(chip, backends):
    lane = Lane("native", gpus=1, chip=chip)
    assert {case.backend for case in CASES if not lane.skip(case)} == backends


@pytest.mark.parametrize(
    ("name", "stand_ins", "evidence", "words"),
    [
        ("ct-int4-128", [], "real", ""),
        ("ct-int4-128", ["a"], "stood in", ""),
        ("w4a16", ["a"], "modelled", "AITER e4048607a5"),
        ("gpt-oss-aiter-tp1", ["a"], "modelled", "FlyDSL kernels ignore the pad"),
    ],
)
def test_every_row_says_what_its_evidence_is(name, stand_ins, evidence, words):
    row = verdict.with_evidence(CaseResult(name, "", "mended", stand_ins=stand_ins), BY_ID[name])
    assert (row.evidence, words in row.assumes, bool(row.assumes)) == (evidence, True, bool(words))


def test_a_run_in_which_no_case_ran_is_not_green():
    report = LaneReport("b200", "B200", 1, {}, [CaseResult("a", "b", "not run")])
    assert (report.exit_code, report.as_json()["ok"]) == (3, False)


RIGHT = Outcome("ok", "", pads=[(0, 64)], hooks={NAN_CASE.fix: "disabled"})
MENDED = Outcome("ok", "", pads=[(0, 0)], effects={NAN_CASE.fix: ["..."]})


@pytest.mark.parametrize(
    ("case", "stock", "fixed", "expected"),
    [
        (NAN_CASE, Outcome("nan", ""), MENDED, "mended"),
        (NAN_CASE, RIGHT, MENDED, "not reproduced"),
        (NAN_CASE, RIGHT, RIGHT, FAILED),
        (NAN_CASE, Outcome("nan", ""), RIGHT, FAILED),
        (NAN_CASE, Outcome("error", "ImportError", stage="build"), MENDED, FAILED),
        (BY_ID["serve-gpt-oss-aiter-tp1"], RIGHT, replace(RIGHT, pads=[]), FAILED),
        (BY_ID["control-aligned-aiter"], RIGHT, MENDED, FAILED),
        (BY_ID["gpt-oss-aiter-tp8"], RIGHT, MENDED, "unchanged"),
        (BY_ID["gpt-oss-aiter-tp8"], Outcome("nan", ""), MENDED, FAILED),
    ],
    ids=["mended", "lucky stock", "lucky, fix off", "luck on one side", "other failure",
         "lucky server", "control touched", "harmless pad", "harmless pad did harm"],
)  # fmt: skip
def test_luck_is_never_a_pass(case, stock, fixed, expected):
    assert verdict.decide(case, stock, fixed, same=True)[0] == expected


def test_dropping_a_harmless_pad_must_keep_the_output():
    assert verdict.decide(BY_ID["gpt-oss-aiter-tp8"], RIGHT, MENDED, same=False)[0] == FAILED


def test_a_real_model_is_served_once_on_aiter_and_may_show_the_nan(monkeypatch):
    monkeypatch.setattr(verify, "find_lane", lambda _: Lane("mi355x", gpus=4))
    plan = verify.LaneRun.make([NAN_CASE.fix], servers=True, model="a/model")
    [case] = [case for case in plan.cases if case.server]
    assert verdict.decide(case, Outcome("nan", ""), MENDED, same=True)[0] == "mended"
