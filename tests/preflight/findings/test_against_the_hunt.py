"""`check` against what real kernels did, in every layout of docs/hunt.md."""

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
    assert "\n".join(table.page(points, results)) + "\n" == (ROOT / "docs/hunt.md").read_text()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kind": "wrong"}, "silently wrong"),
        ({"effects": ["a fix"]}, "runs right"),
        ({"kind": "error"}, "check says clean"),
        ({"kind": "unknown"}, "not measured"),
    ],
)
def test_the_hunt_notices(hunt, change, words):
    table, [point, *_], results = hunt
    results[point.id]["plugin"] |= change
    assert any(words in problem for problem in table.problems([point], results))
