import json
from importlib.metadata import version

import pytest

from moepad.audit.status import Status, fix_status
from moepad.harness.results import FAILED, CaseResult, Outcome
from moepad.shared.registry import FIX_IDS
from moepad.shared.settings import DISABLE, Settings


def states(done):
    return {fix["id"]: fix["state"] for fix in json.loads(done.stdout)["fixes"]}


def test_an_image_with_the_wheel_is_protected(moepad, needed_fixes):
    done = moepad("status", "--json")
    assert done.returncode == 0
    evidence = {fix["id"]: fix["evidence"] for fix in json.loads(done.stdout)["fixes"]}
    assert (evidence.pop("aiter-intermediate-pad"), set(evidence.values())) == (
        "modelled",
        {"stood in"},
    )
    assert states(done) == {
        fix: "active" if fix in needed_fixes else "fixed-upstream" for fix in FIX_IDS
    }


@pytest.mark.fault("modular-without-dp", "w4a16-bias", "fused-lora-tp1")
def test_a_fix_that_is_off_or_not_loaded_exits_1_with_the_cure(moepad):
    done = moepad("status", VLLM_PLUGINS="moepad_cuda,moepad_load", **{DISABLE: "lora-slice"})
    assert done.returncode == 1
    rows = {" ".join(line.split()[:2]) for line in done.stdout.splitlines()}
    assert {
        "finalize-width active",
        "aiter-intermediate-pad not-loaded",
        "lora-slice disabled",
    } <= rows
    assert "VLLM_PLUGINS=moepad_cuda,moepad_load,moepad_rocm" in done.stdout


@pytest.mark.fault("modular-without-dp", "w4a16-bias")
def test_a_dev_build_with_a_renamed_target(moepad, edited_vllm):
    folder = edited_vllm(
        ("model_executor/layers/fused_moe/modular_kernel.py", "_prepare(", "_dispatch("),
        ("_version.py", repr(version("vllm")), "'0.1.dev1+gabc'"),
    )
    (folder / "vllm-0.1.dev1+gabc.dist-info").mkdir()
    (folder / "vllm-0.1.dev1+gabc.dist-info/METADATA").write_text(
        "Name: vllm\nVersion: 0.1.dev1+gabc\n"
    )
    done = moepad("status", "--json", PYTHONPATH=str(folder))
    assert json.loads(done.stdout)["versions"]["vllm"] == "0.1.dev1+gabc"
    assert done.returncode == 1
    assert states(done)["finalize-width"] == "unrecognised"
    assert states(done)["aiter-intermediate-pad"] == "active"


def test_a_vllm_that_cannot_be_exercised_exits_3(moepad, tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text("raise ImportError('a broken install')")
    done = moepad("status", "--json", PYTHONPATH=str(tmp_path))
    assert (done.returncode, set(states(done).values())) == (3, {"unrecognised"})
    assert "a broken install" in done.stdout


def test_a_probe_that_breaks_for_another_reason_is_not_an_answer():
    broken = Outcome("error", "TypeError", stage="build", hooks={"reload-padding": "installed"})
    result = CaseResult("reload-trtllm", "reload-padding", FAILED, "TypeError", broken, broken)
    found = fix_status("reload-padding", [result])
    assert (found.state, Status([found], {}, Settings()).exit_code) == ("unrecognised", 3)


@pytest.mark.parametrize(
    ("pad", "hook", "expected"),
    [
        (0, "installed", ("fixed-upstream", 0)),
        (64, "installed", ("active", 0)),
        (64, "disabled", ("disabled", 3)),
        (64, "not-loaded", ("not-loaded", 3)),
    ],
)
def test_a_right_answer_with_a_pad_declared_is_not_an_upstream_fix(pad, hook, expected):
    fix = "aiter-intermediate-pad"
    stock, fixed = Outcome("ok", "", pads=[(0, pad)]), Outcome("ok", "", hooks={fix: hook})
    found = fix_status(fix, [CaseResult("w4a4", fix, "not reproduced", "", stock, fixed)])
    assert (found.state, found.exit_code) == expected
