"""A run that measured nothing leaves no earlier run's pass behind."""

import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from moepad.cli.main import main
from moepad.harness.results import LaneReport
from moepad.prove.results import UNKNOWN, Contents, Measurement, Proof, Side

TESTS = Path(__file__).parents[1]
PASSING = TESTS / "stored/verify-schema-1.json"
MODEL = TESTS / "preflight/models/gemma-4.json"


@pytest.mark.parametrize(
    "words",
    [
        "verify --output r.json no-such-case",
        "verify --output r.json --lane no-such-lane",
        "verify --out=r.json --lane mi355x",
        "prove no-such-model",
        f"prove {MODEL} --timeout never",
    ],
)
def test_the_files_say_that_nothing_was_measured(tmp_path, words):
    shutil.copy(PASSING, tmp_path / "r.json")
    (tmp_path / "r.xml").write_text('<testsuite tests="1"><testcase name="a"/></testsuite>')
    command = [sys.executable, "-m", "moepad", *words.split(), "--junit", "r.xml"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode in (2, 3)
    assert ElementTree.parse(tmp_path / "r.xml").getroot().get("errors") == "1"
    assert main(["report", str(tmp_path / "r.json")]) == (3 if "verify" in words else 0)


def test_listing_the_cases_is_no_run(tmp_path):
    report = shutil.copy(PASSING, tmp_path / "r.json")
    assert main(["verify", "--list", "--output", str(report)]) == 0
    assert report.read_bytes() == PASSING.read_bytes()


def test_a_proof_that_measured_only_some_layers_is_no_pass():
    side = Side(Contents(("a", "b")), [Measurement("ok", ""), Measurement(UNKNOWN, "no format")])
    proof = Proof("model", "TP2", "H200", {}, side, side, [])
    assert proof.exit_code == LaneReport.from_json(proof.as_json()).exit_code == 3
