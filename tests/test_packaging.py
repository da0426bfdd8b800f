"""The wheel, installed outside the checkout. Nothing here needs the network."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so that both are tested."""
    folder = tmp_path_factory.mktemp("wheel")
    ignore = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder / "source", ignore=ignore, symlinks=True)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder / "source"]
    subprocess.run(build, check=True, capture_output=True)
    [built] = folder.glob("*-py3-none-any.whl")
    return zipfile.ZipFile(built)


def run_from(wheel, folder, *args, beside=()):
    """In an empty environment, which knows nothing of the editable install."""
    wheel.extractall(folder / "site")
    python = folder / "env/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder / "site"), *beside])}
    command = [python, "-m", "moepad", *args]
    return subprocess.run(command, capture_output=True, text=True, env=env, cwd=folder)


def test_everything_installs_under_moepad_and_nothing_is_missing(wheel):
    names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    walk = os.walk(ROOT / "moepad", followlinks=True)
    files = (Path(folder, name).relative_to(ROOT) for folder, _, names in walk for name in names)
    assert names == {str(file) for file in files if file.suffix in (".py", ".typed", ".json")}
    assert "moepad/shared/padding.py" in names


def test_installing_it_brings_neither_vllm_nor_torch(wheel):
    [name] = [name for name in wheel.namelist() if name.endswith("/METADATA")]
    metadata = message_from_bytes(wheel.read(name))
    required = [line for line in metadata.get_all("Requires-Dist") if "extra ==" not in line]
    assert {line.partition(">")[0] for line in required} == {
        "wrapt",
        "pyyaml",
        "prometheus-client",
        "python-dotenv",
        "tree-sitter",
        "tree-sitter-bash",
    }
    assert metadata["License-Expression"] == "Apache-2.0"


@pytest.mark.parametrize("command", ["verify", "status", "revert-check"])
def test_without_vllm_it_says_so_and_exits_3(wheel, tmp_path, command):
    done = run_from(wheel, tmp_path, command)
    assert done.returncode == 3
    assert done.stderr.startswith(f"moepad {command}: vLLM is not installed")


def test_verify_from_the_wheel_beside_a_folder_named_shared(wheel, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/__init__.py").write_text("raise ImportError('the wrong shared')")
    beside = [sysconfig.get_path("purelib")]
    done = run_from(wheel, tmp_path, "verify", "--lane=cpu", "--json", "w4a16-bias", beside=beside)
    assert done.returncode == 0, done.stderr
    assert [case["verdict"] for case in json.loads(done.stdout)["cases"]] == ["mended"]
    assert "a model of its tiles and scratch" in done.stderr
