import json
import subprocess
import sys

import pytest

from tools import ROOT

COMPARE = [sys.executable, "-m", "tools.compare"]


@pytest.mark.parametrize(("vendor", "models"), [("nvidia", "qwen3"), ("amd", "gpt-oss")])
def test_agrees_with_the_installed_vllm(vendor, models):
    command = [*COMPARE, "--json", "--draws=1", f"--vendor={vendor}"]
    result = subprocess.run(
        [*command, f"--only={models}"], capture_output=True, text=True, cwd=ROOT
    )
    report = json.loads(result.stdout)
    assert report["disagreements"] == [], result.stderr[-3000:]
    assert report["compared"] > 25 and result.returncode == 0


def test_every_architecture_is_read_as_vllm_builds_it():
    command = [*COMPARE, "--json", "--vendor=architectures"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    report = json.loads(result.stdout)
    assert report["disagreements"] == [], result.stderr[-3000:]
    assert report["architectures"] > 2 * len(report["not_built"]), report["not_built"]


def test_whole_models_build_as_it_says_and_weigh_what_it_says():
    command = [*COMPARE, "--json", "--vendor=whole-models"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    report = json.loads(result.stdout)
    assert report["disagreements"] == [], result.stderr[-3000:]
    assert report["whole_models"] >= 20, report["not_built"]
