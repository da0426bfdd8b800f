"""The commands in surroundings that are broken, or that could mislead them."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import pytest

from moepad.cli.main import main
from moepad.harness import container
from moepad.matrix import runner
from moepad.matrix.cases import BY_ID
from moepad.matrix.serving.launch import Server, ServerError

MOEPAD = (sys.executable, "-m", "moepad")
QUICK = "control-monolithic"


def test_a_read_only_home_a_relative_path_and_a_full_report_file(edited_vllm, tmp_path):
    """One run, since each costs an import of vLLM. The vLLM on the path has no metadata."""
    folder = edited_vllm(("_version.py", repr(version("vllm")), "'0.7.7'"))
    (tmp_path / "file").touch()  # under which not even root can make a folder
    env = {k: v for k, v in os.environ.items() if not k.startswith("XDG_")}
    env |= {"PYTHONPATH": folder.name, "HOME": str(tmp_path / "file/home")}
    command = [*MOEPAD, "verify", "--lane=cpu", QUICK, "--json", "--junit", "/dev/full"]
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=folder.parent)
    report = json.loads(done.stdout)
    assert (report["ok"], report["complete"], report["versions"]["vllm"]) == (True, True, "0.7.7")
    assert done.returncode == 2 and "cannot write /dev/full: No space left" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_server_imports_nothing_from_the_current_folder(tmp_path, monkeypatch):
    for folder, words in (("here", "from the current folder"), ("path", "from the path")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "vllm.py").write_text(f"raise SystemExit('{words}')")
    monkeypatch.chdir(tmp_path / "here")
    env = {**os.environ, "PYTHONPATH": "../path"}
    with Server([], env, tmp_path / "log", 30) as server, pytest.raises(ServerError) as error:
        server.wait_until_ready()
    assert "from the path" in str(error.value)


def test_finished_cases_outlive_the_host_and_are_never_green(tmp_path, capsys):
    as_json, junit = tmp_path / "report.json", tmp_path / "report.xml"
    command = [*MOEPAD, "verify", "--lane=cpu", "--json", "--output", as_json, "--junit", junit]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        ran = []
        while not ran and process.poll() is None:  # each read must find a whole file
            time.sleep(0.1)
            cases = json.loads(as_json.read_text())["cases"] if as_json.exists() else []
            ran = [case["id"] for case in cases if case["verdict"] != "not run"]
        shutil.copy(as_json, tmp_path / "if-killed.json")
        assert ElementTree.parse(junit).getroot().get("errors") == "1"
        [host] = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.killpg(int(host), signal.SIGKILL)
        printed, errors = process.communicate()
    report = json.loads(printed)
    assert (process.returncode, report["ok"], report["complete"]) == (3, False, False)
    assert b"host process ended" in errors and b"Traceback" not in errors
    assert set(ran) <= {
        case["id"] for case in report["cases"] if case["fixed"] or case["verdict"] != "not run"
    }
    assert json.loads(as_json.read_text()) == report
    for file in (as_json, tmp_path / "if-killed.json"):
        assert main(["report", str(file)]) == 3
        assert "INCOMPLETE" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["status", "verify --lane=cpu", "revert-check lora-slice"])
@pytest.mark.parametrize(
    ("broken", "cure"),
    [("shared memory", "--shm-size"), ("no temp folder", "TMPDIR"), ("full", "TMPDIR")],
)
def test_the_containers_problem_is_named(command, broken, cure, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("moepad.cli.output.clean_up_on_sigterm", lambda: None)
    if broken == "shared memory":
        monkeypatch.setattr(container, "SHARED_MEMORY", Path("/proc"))  # read-only, to root too
    elif broken == "full":
        monkeypatch.setattr(container, "LEAST_BYTES", 2**60)
    else:
        monkeypatch.setattr(tempfile, "tempdir", None)
        monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: ["/proc"])
    assert main(command.split()) == 3
    printed, errors = capsys.readouterr()
    assert broken in errors and cure in errors and "unrecognised" not in printed


def test_a_disk_that_fills_up_during_a_case_is_not_blamed_on_the_fix(in_ranks):
    with pytest.raises(container.ContainerError, match="filled up"):
        in_ranks("rank_loading:fill_the_disk", QUICK)


def test_too_little_shared_memory_for_vllms_queues_is_the_containers_problem():
    from vllm.distributed.device_communicators.shm_broadcast import ShmRingBuffer

    size = shutil.disk_usage(container.SHARED_MEMORY).total + 1
    with pytest.raises(RuntimeError) as refusal:
        ShmRingBuffer(n_reader=1, max_chunk_bytes=size, max_chunks=1)
    with pytest.raises(container.ContainerError, match="--shm-size"):
        container.blame_a_full_disk(str(refusal.value))


def test_what_a_rank_sends_back_does_not_grow_with_its_outputs(cpu_host):
    case = replace(BY_ID[QUICK], batches=((512,),), repeated=True)
    job = runner.make_job(case, cpu_host.lane, 4)
    expected = runner.reference(cpu_host, job).value
    whole, brief = (
        cpu_host.run(runner.job_group(replace(job, expected=given), {}))
        for given in (None, expected)
    )
    sizes = [len(pickle.dumps(runner.outputs(results))) for results in (whole, brief)]
    assert sizes[0] > 3e6 and sizes[1] < 2e3
    assert runner.outcome(job, whole, expected) == runner.outcome(job, brief, expected)


def test_a_full_stdout_is_named():
    model = Path(__file__).parents[1] / "preflight/models/gemma-4.json"
    with open("/dev/full", "w") as full:
        command = [*MOEPAD, "check", model, "--gpu=b200"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 3
    assert done.stderr == "moepad check: cannot write its output: No space left on device\n"
