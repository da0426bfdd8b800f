import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

ROOT = Path(__file__).parents[2]
BUILDKITE, GITHUB = ROOT / "ci/buildkite.yml", ROOT / "ci/github-actions.yml"


def run(*command, **env):
    env = os.environ | {"MOEPAD_PYTHON": sys.executable} | {k: str(v) for k, v in env.items()}
    return subprocess.run(command, capture_output=True, text=True, env=env)


@pytest.fixture
def checkout(tmp_path):
    """The scripts write beside themselves."""
    ignore = shutil.ignore_patterns(".*", "build", "dist", "reports", "tests", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignore, symlinks=True)


@pytest.mark.parametrize(
    ("file", "schema"), [(BUILDKITE, "buildkite"), (GITHUB, "github-workflows")]
)
def test_the_pipelines_fit_their_schemas(file, schema):
    done = run(sys.executable, "-m", "check_jsonschema", "--builtin-schema", schema, file)
    assert done.returncode == 0, done.stdout


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint():
    done = run("actionlint", GITHUB)
    assert done.returncode == 0, done.stdout


def test_nothing_retries_and_no_fork_reaches_a_gpu():
    steps = yaml.safe_load(BUILDKITE.read_text())["steps"]
    assert all(step["retry"] == {"automatic": False, "manual": False} for step in steps)
    by_key, jobs = (
        {step.get("key"): step for step in steps},
        yaml.safe_load(GITHUB.read_text())["jobs"],
    )
    for lane in ("cpu", "native", "b200", "mi355x"):
        assert (
            by_key[lane]["command"]
            == jobs[lane]["steps"][1]["run"]
            == f"ci/docker.sh {lane} --serve"
        )
    for lane in ("native", "b200", "mi355x"):
        assert by_key[lane]["if"].startswith("build.pull_request.repository.fork != true && ")
        assert "head.repo.full_name == github.repository" in jobs[lane]["if"]
    assert "pull_request_target" not in GITHUB.read_text()


def test_both_pipelines_try_the_nightly_images_and_can_leave_a_lane_out():
    steps = {step.get("key"): step for step in yaml.safe_load(BUILDKITE.read_text())["steps"]}
    workflow = yaml.safe_load(GITHUB.read_text())
    jobs, crons = workflow["jobs"], [each["cron"] for each in workflow[True]["schedule"]]
    assert "schedule" in steps["nightly"]["if"] and "NIGHTLY=1" in steps["nightly"]["command"]
    assert crons[1] in jobs["nightly"]["if"] and crons[1] in workflow["env"]["MOEPAD_NIGHTLY"]
    assert crons[0] in jobs["sweep"]["if"]
    vendors = jobs["nightly"]["strategy"]["matrix"]["vendor"]
    assert vendors == steps["nightly"]["matrix"] == ["nvidia", "amd"]
    for lane in ("native", "b200", "mi355x"):
        assert f'"${{MOEPAD_SKIP_LANES:-}}" !~ /{lane}/' in steps[lane]["if"]
        assert f"!contains(vars.MOEPAD_SKIP_LANES, '{lane}')" in jobs[lane]["if"]


def echoing(folder, name, code):
    """A PATH in which that program prints its arguments, a line each."""
    (folder / name).write_text(f"#!/bin/sh\nprintf '%s\\n' \"$@\"\nexit {code}\n")
    (folder / name).chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


@pytest.mark.parametrize(
    ("lane", "vendor", "image"),
    [("cpu", "nvidia", "openai"), ("cpu", "amd", "openai-rocm"), ("mi355x", "", "openai-rocm")],
)
def test_a_nightly_run_pulls_the_vendors_image(checkout, tmp_path, lane, vendor, image):
    settings = {"MOEPAD_NIGHTLY": 1, "MOEPAD_CPU_VENDOR": vendor, "MOEPAD_CUDA_IMAGE": "pinned"}
    done = run(checkout / "ci/docker.sh", lane, PATH=echoing(tmp_path, "docker", 0), **settings)
    assert done.stdout.splitlines()[-3] == f"vllm/vllm-{image}:nightly"
    assert "--pull\nalways" in done.stdout


@pytest.mark.parametrize("lane", ["cpu", "native", "b200", "mi355x"])
def test_a_hardware_lane_also_runs_the_tests_that_need_a_gpu(checkout, tmp_path, lane):
    echoing(tmp_path, "python", 0)
    settings = {"MOEPAD_INSTALL": 0, "MOEPAD_REPORTS": tmp_path / "reports"}
    done = run(checkout / "ci/lane.sh", lane, MOEPAD_PYTHON=tmp_path / "python", **settings)
    assert (f"-m\ngpu\n--lane\n{lane}" in done.stdout) == (lane != "cpu")


@pytest.mark.parametrize(
    ("lane", "devices", "image"),
    [
        ("cpu", set(), "cuda"),
        ("b200", {"all"}, "cuda"),
        ("native", {"all"}, "cuda"),
        ("mi355x", {"/dev/kfd", "/dev/dri"}, "rocm"),
    ],
)
def test_each_vendor_gets_its_image_and_devices(checkout, tmp_path, lane, devices, image):
    settings = {"MOEPAD_CUDA_IMAGE": "cuda", "MOEPAD_ROCM_IMAGE": "rocm"}
    path = echoing(tmp_path, "docker", 7)
    done = run(checkout / "ci/docker.sh", lane, "--serve", PATH=path, **settings)
    args = done.stdout.splitlines()
    assert done.returncode == 7
    assert args[-4:] == [image, "/moepad/ci/lane.sh", lane, "--serve"]
    assert {args[i + 1] for i, arg in enumerate(args) if arg in ("--gpus", "--device")} == devices


def test_the_lane_script_and_the_summary_on_the_cpu_lane(checkout):
    reports = checkout / "reports"
    settings = {"MOEPAD_INSTALL": 0, "MOEPAD_REPORTS": reports}
    done = run(checkout / "ci/lane.sh", "cpu", "w4a16-bias", "control-monolithic", **settings)
    assert done.returncode == 0, done.stderr
    report = json.loads((reports / "cpu.json").read_text())
    assert (report["schema"], report["lane"], report["device"]) == (1, "cpu", "CPU")
    assert {"vllm", "torch", "flashinfer", "aiter"} <= set(report["versions"])
    facts = {
        p.get("name"): p.get("value")
        for p in ElementTree.parse(reports / "cpu.xml").iter("property")
    }
    assert facts["vllm"] == report["versions"]["vllm"]
    assert facts["stand_ins"] == "; ".join(report["stand_ins"]) != ""
    summary = run(checkout / "ci/summary.sh").stdout
    assert summary == (reports / "cpu.md").read_text()
    assert "| mended (modelled) | _not run_ | _not run_ |" in summary
    assert "not tested:** b200" in run(checkout / "ci/summary.sh", MOEPAD_SKIP_LANES="b200").stdout

    assert run(checkout / "ci/lane.sh", "cpu", "typo", **settings).returncode == 2
    assert not json.loads((reports / "cpu.json").read_text())["complete"]
    assert run(checkout / "ci/summary.sh").returncode == 3


@pytest.mark.parametrize(
    ("test", "code"),
    [
        ("def test_actionlint(): pytest.skip()", 0),
        ("def test_other(): pytest.skip()", 1),
        ("pytest.importorskip('no_such_module')", 2),
    ],
    ids=["expected", "a test", "a whole file"],
)
def test_ci_fails_on_a_skip_that_it_does_not_expect(tmp_path, test, code):
    for name in ("conftest.py", "expected_skips.txt"):
        shutil.copy(ROOT / "tests" / name, tmp_path)
    (tmp_path / "test_it.py").write_text(f"import pytest\n{test}\n")
    command = [sys.executable, "-m", "pytest", "--strict-skips"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "unexpected skip" in done.stdout) == (code, code > 0)
    assert "--strict-skips" in (ROOT / ".ci/run").read_text()


def test_the_kernel_cache_keeps_each_aiters_own_kernels(tmp_path):
    jit = tmp_path / "site/aiter/jit"
    (jit / "flydsl_cache").mkdir(parents=True)
    for name in ("../__init__.py", "module_moe.so", "flydsl_cache/kernel"):
        (jit / name).write_text("as shipped")

    def folders():
        script = ROOT / "ci/kernel_cache.py"
        done = run(sys.executable, script, tmp_path / "cache", PYTHONPATH=tmp_path / "site")
        return {k: Path(v) for k, v in (line.split("=", 1) for line in done.stdout.splitlines())}

    first = folders()
    assert all(tmp_path / "cache" in folder.parents for folder in first.values())
    assert (first["AITER_JIT_DIR"] / "module_moe.so").read_text() == "as shipped"
    assert (first["FLYDSL_RUNTIME_CACHE_DIR"] / "kernel").exists()
    assert folders() == first
    (jit / "core.py").write_text("another AITER")
    assert folders()["AITER_JIT_DIR"] != first["AITER_JIT_DIR"]
