"""Ranks and servers that die, hang or are interrupted."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

from moepad.harness.lanes import CPU
from moepad.harness.process.groups import Group
from moepad.harness.process.host import lane_environment
from moepad.harness.results import FAILED, Outcome
from moepad.matrix import runner, verdict
from moepad.matrix.cases import BY_ID
from moepad.matrix.serving.launch import Server, ServerError, first_error


def marked(mark):
    """The live processes that have `mark` in their environment."""
    found = []
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if mark.encode() in environ.read_bytes():
                found.append(int(environ.parent.name))
    return found


def eventually(condition, seconds):
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        time.sleep(0.05)
    return condition()


@pytest.mark.parametrize(
    ("how", "first"),
    [
        ("die", "died (Killed)"),
        ("raise", "ValueError: rank 1's own words"),
        ("assert", 'AssertionError: assert (rank, how) != (1, "assert")'),
        ("hang", "hung for 2 s"),
    ],
)
def test_a_failing_rank_fails_its_group_and_no_other(cpu_host, how, first):
    def run(behaviour, deadline):
        return cpu_host.run(Group("rank_stand_ins:misbehave", (behaviour,), 2, deadline=deadline))

    assert sorted(result.value for result in run("nothing", 60)) == [0, 1]
    results = run(how, 2 if how == "hang" else 60)
    assert not any("hung for 60" in result.error for result in results)
    assert results[0].error == first
    assert how == "hang" or results[0].rank == 1
    assert all(result.error for result in results)
    assert not any(result.error for result in run("nothing", 60))


def test_a_case_past_its_deadline_fails_and_the_next_still_runs(cpu_host):
    cases = [BY_ID["split-352-tp2"], BY_ID["w4a16"]]
    results = list(runner.run_cases(cpu_host, cases, deadline=0.001))
    assert [(r.id, r.verdict) for r in results] == [(case.id, FAILED) for case in cases]
    assert "hung" in results[0].reason


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_stopping_verify_leaves_no_process(stop, tmp_path):
    mark = uuid.uuid4().hex
    command = [sys.executable, "-m", "moepad", "verify", "--lane", "cpu"]
    with subprocess.Popen(
        command,
        env=os.environ | {"MARK": mark, "TMPDIR": str(tmp_path)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        assert eventually(lambda: len(marked(mark)) >= 8, 120), "no rank started"
        process.send_signal(stop)
        errors = process.communicate(timeout=30)[1]
    assert eventually(lambda: not marked(mark), 10)
    if stop == signal.SIGINT:
        assert (process.returncode, errors) == (130, "moepad verify: interrupted\n")
        assert not list(tmp_path.iterdir())


def test_a_server_past_its_deadline_is_stopped(tmp_path):
    mark = uuid.uuid4().hex
    env = lane_environment(CPU) | {"MARK": mark, "HF_HUB_OFFLINE": "1"}
    with Server([str(tmp_path)], env, tmp_path / "log", deadline=1) as server:
        with pytest.raises(ServerError, match="within 1 s"):
            server.wait_until_ready()
        assert marked(mark)
    assert not marked(mark)


def test_nccls_bare_assertion_counts_as_the_width_fault():
    log = """\
WARNING 12:00 Traceback (most recent call last):
WARNING 12:00 ValueError: harmless
(Worker_DP0) ERROR 12:01 Traceback (most recent call last):
(Worker_DP0) ERROR 12:01     assert output.shape == output_shape
(Worker_DP0) ERROR 12:01            ^^^^^^^^^^^^^^^^^^^^^^^^^^^^
(Worker_DP0) ERROR 12:01 AssertionError
(EngineCore) ERROR 12:02 RuntimeError: the engine died
"""
    stock = Outcome("error", first_error(log), stage="run")
    assert stock.detail == "AssertionError: assert output.shape == output_shape"
    for name in ("serve-gpt-oss-dp2-ep", "gpt-oss-dp2-ep", "shared-experts-dp2"):
        assert verdict.shows_fault(BY_ID[name], stock)
