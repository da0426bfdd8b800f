"""The names that the manual shows keep working, and stored reports keep opening."""

import inspect
import json
import pkgutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

from moepad.guard.proof import read_result
from moepad.harness import report_formats
from moepad.matrix.cases import BY_ID
from moepad.preflight import check
from moepad.prove.results import Contents, Measurement, Proof, Side
from moepad.shared import fix_log, registry, settings

TESTS = Path(__file__).parent
STORED = TESTS / "stored"
SURFACE = json.loads((STORED / "surface.json").read_text())
VERIFY, REVERT, PROVE = (
    STORED / f"{name}-schema-1.json" for name in ("verify", "revert-check", "prove")
)


def fields(value, path=""):
    """The dotted path of every key. Tables keyed by a fix's id count as one field."""
    if isinstance(value, list):
        return {field for item in value for field in fields(item, path)}
    if not isinstance(value, dict) or path.endswith(("effects", "hooks", "problems")):
        return {path}
    return {path, *(f for key, item in value.items() for f in fields(item, f"{path}.{key}"))}


@pytest.mark.parametrize(("name", "parameters"), SURFACE["python"].items())
def test_documented_python_names_and_their_leading_parameters(name, parameters):
    found = pkgutil.resolve_name(name)
    if parameters is not None:
        now = list(inspect.signature(found).parameters.values())
        assert [parameter.name for parameter in now[: len(parameters)]] == parameters
        assert all(added.default is not added.empty for added in now[len(parameters) :])


@pytest.mark.parametrize(("command", "flags"), SURFACE["flags"].items())
def test_commands_and_their_flags(command, flags):
    words = [sys.executable, *command.split(), "--help"]
    text = subprocess.check_output(words, text=True, cwd=TESTS.parent)
    assert set(flags) <= set(text.replace(",", " ").split())


def test_ids_variables_entry_points_and_scripts():
    assert set(SURFACE["cases"]) <= set(BY_ID)
    assert set(SURFACE["fixes"]) <= {*registry.FIX_IDS, *registry.RETIRED_IDS}
    assert set(SURFACE["variables"]) <= set(settings.VARIABLES)
    points = {f"{p.group} {p.name} {p.value}" for p in distribution("vllm-moepad").entry_points}
    assert set(SURFACE["entry_points"]) <= points
    assert all((TESTS.parent / script).exists() for script in SURFACE["scripts"])


def test_the_fields_of_check_and_of_the_live_report():
    model = TESTS / "preflight/models/deepseek-v4.1-flash.json"
    report = check(model, "-tp 4 --moe-backend aiter", gpu="mi355x", vllm="0.32.0", env={})
    assert set(SURFACE["check"]) <= fields(report.to_json())
    assert set(SURFACE["worker"]) <= fields(fix_log.engine.snapshot())


def test_the_fields_of_status(audit):
    assert set(SURFACE["status"]) <= fields(json.loads(audit("status", "--json").stdout))


def test_a_stored_verify_report_opens_whole(moepad):
    stored = json.loads(VERIFY.read_text())
    again = json.loads(json.dumps(report_formats.read_report(VERIFY).as_json()))

    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        if isinstance(old, list):
            return len(new) == len(old) and all(map(holds, new, old))
        return new == old

    assert holds(again, stored)
    done = moepad("report", VERIFY)
    assert done.returncode == 0
    assert all(
        f"| {case['id']} | {case['fix']} | {case['verdict']} (" in done.stdout
        for case in stored["cases"]
    )


def test_a_stored_prove_report_opens_and_todays_has_its_fields(moepad):
    stored = json.loads(PROVE.read_text())
    [case] = stored["cases"]
    done = moepad("report", PROVE)
    assert done.returncode == 0 and f"| {case['id']} | {case['fix']} | **mended**" in done.stdout
    assert read_result(PROVE.read_text(), "").verdict == "right"
    sides = (Side(Contents((case["id"],)), [Measurement(**case[s])]) for s in ("stock", "fixed"))
    again = Proof(
        *(stored[key] for key in ("source", "layout", "device", "versions")), *sides, [""]
    )
    assert fields(stored) <= fields(again.as_json())


@pytest.mark.parametrize("baseline", [VERIFY, REVERT], ids=["verify", "revert-check"])
def test_stored_reports_serve_as_a_baseline(audit, baseline):
    done = audit("revert-check", "aiter-intermediate-pad", "--baseline", baseline, "--json")
    assert "the baseline ran on a stand-in" in done.stdout, done.stderr
    assert fields(json.loads(REVERT.read_text())) <= fields(json.loads(done.stdout))
