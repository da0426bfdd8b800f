"""`check` against what real kernels did, in every layout of the hunt."""

import pytest

from tools import STORED
from tools.hunt import grid, judge


@pytest.fixture
def hunt():
    return list(grid.grid()), judge.read(STORED / "hunt.jsonl")


def test_check_agrees_with_the_hardware(hunt):
    points, results = hunt
    assert len(points) >= 500
    assert list(judge.problems(points, results)) == []


@pytest.mark.parametrize(
    ("side", "change", "words"),
    [
        ("plugin", {"kind": "wrong"}, "silently wrong"),
        ("plugin", {"effects": ["a fix"]}, "runs right"),
        ("stock", {"kind": "wrong"}, "check says clean"),
        ("plugin", {"kind": "error", "stage": "run"}, "crashed with the plugin"),
        ("plugin", {"kernel": "MarlinExperts"}, "check expects TRITON"),
        ("plugin", {"kind": "unknown"}, "not measured"),
    ],
)
def test_the_hunt_notices(hunt, side, change, words):
    points, results = hunt
    point = next(point for point in points if point.format == "bf16" and not point.fast)
    results[point.id][side] |= change
    assert any(words in problem for problem in judge.problems([point], results))
