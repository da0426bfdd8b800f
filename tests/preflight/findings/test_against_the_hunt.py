"""`check` against what real kernels did, in every layout of the hunt."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture
def hunt(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "ci")
    import hunt_grid
    import hunt_table

    return hunt_table, list(hunt_grid.grid()), hunt_table.read(ROOT / "tests/stored/hunt.jsonl")


def test_check_agrees_with_the_hardware_and_the_page_is_current(hunt):
    table, points, results = hunt
    assert len(points) >= 500
    assert list(table.problems(points, results)) == []
    assert "\n".join(table.page(points, results)) in (ROOT / "docs/cost.md").read_text()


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
    table, points, results = hunt
    point = next(point for point in points if point.format == "bf16")
    results[point.id][side] |= change
    assert any(words in problem for problem in table.problems([point], results))
