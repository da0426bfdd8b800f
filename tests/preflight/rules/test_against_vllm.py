import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "ci" / "compare_preflight.py"


@pytest.mark.parametrize(("vendor", "models"), [("nvidia", "qwen3"), ("amd", "gpt-oss")])
def test_agrees_with_the_installed_vllm(vendor, models):
    command = [sys.executable, SCRIPT, "--json", "--draws=1", f"--vendor={vendor}"]
    result = subprocess.run([*command, f"--only={models}"], capture_output=True, text=True)
    report = json.loads(result.stdout)
    assert report["disagreements"] == [], result.stderr[-3000:]
    assert report["compared"] > 25 and result.returncode == 0


def test_every_architecture_is_read_as_vllm_builds_it():
    command = [sys.executable, SCRIPT, "--json", "--vendor=architectures"]
    result = subprocess.run(command, capture_output=True, text=True)
    report = json.loads(result.stdout)
    assert report["disagreements"] == [], result.stderr[-3000:]
    assert report["architectures"] > 2 * len(report["not_built"]), report["not_built"]


def test_whole_models_build_as_it_says_and_weigh_what_it_says():
    command = [sys.executable, SCRIPT, "--json", "--vendor=whole-models"]
    result = subprocess.run(command, capture_output=True, text=True)
    report = json.loads(result.stdout)
    assert report["disagreements"] == [], result.stderr[-3000:]
    assert report["whole_models"] >= 20, report["not_built"]
