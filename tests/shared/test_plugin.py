import json
import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

from moepad.shared.registry import FIX_IDS, plugin_name
from moepad.shared.settings import DISABLE, STRICT, VARIABLES

REGISTER = "from moepad import cuda_fix as a, rocm_fix as b, load_fix as c\n"
REGISTER += "for p in a, b, c: p.register()\n"


def python(*args, **env):
    env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"} | env
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, env=env)


def test_the_entry_points_are_the_three_fix_packages_and_no_platform():
    points = distribution("vllm-moepad").entry_points
    assert {point.group for point in points} == {"console_scripts", "vllm.general_plugins"}
    assert points.select(group="vllm.general_plugins").names == set(map(plugin_name, FIX_IDS))


def test_registration_imports_neither_torch_nor_vllm():
    done = python("-c", REGISTER + "import sys; print({'torch', 'vllm'} & set(sys.modules))")
    assert (done.stdout, done.stderr) == ("set()\n", "")


def test_registration_before_the_targets_is_idempotent_and_survives_fork_and_spawn():
    """Every case of the matrix registers after the targets have been imported."""
    done = python(Path(__file__).parents[1] / "programs/registration.py", VLLM_TARGET_DEVICE="cpu")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["early"] == found["late"] == []
    assert found["parent"] == found["fork"] == found["spawn"] == [1, 1]
    assert found["variables"] == [*VARIABLES, "VLLM_MOEPAD_FIXES"]


def test_a_bad_setting_stops_vllm_serve_with_one_message():
    env = {DISABLE: "finalise-width", "VLLM_TARGET_DEVICE": "cpu"}
    done = python(
        "-m", "vllm.entrypoints.cli.main", "serve", "unused", "--host", "127.0.0.1", **env
    )
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert "unknown value 'finalise-width'; valid: all, finalize-width," in done.stderr


def test_a_missing_dependency_stops_start_up_instead_of_being_logged():
    done = python("-c", "import sys; sys.modules['wrapt'] = None\n" + REGISTER)
    assert "in register" in done.stderr
    assert done.returncode == 1


@pytest.mark.parametrize(
    ("change", "problem"),
    [("signature", "has no parameter hidden_states"), ("moved module", "has no module")],
)
def test_an_unrecognised_target_warns_and_leaves_vllm_alone(in_ranks, change, problem):
    arguments = ("rank_changed_vllm:register_on_changed_vllm", "modular-without-dp", change)
    [result] = in_ranks(*arguments)
    entry, patched = result.value
    assert (entry["hook"], entry["layers"], patched) == ("unrecognised", 0, False)
    assert problem in entry["problem"]
    assert "finalize-width is NOT applied" in result.log
    assert not in_ranks(*arguments, env={STRICT: "1"})[0].error  # only the guard knows the need
