"""Writes every result that needs no new measurement, from the records and the stored runs."""

import json
from collections.abc import Iterable
from pathlib import Path

from moepad.preflight.findings.wins import FILE as WINS_FILE
from tools import RESULTS, ROOT, STORED
from tools.bench import decode_tables
from tools.hunt import grid, judge
from tools.pages import benchmark, fix_index, hunt, models, rule_tables, speed_chart


def texts() -> dict[Path, str]:
    run = json.loads((STORED / "speed.json").read_text())
    pages: dict[Path, Iterable[str]] = {
        RESULTS / "reference.md": (*fix_index.lines(), *rule_tables.lines()),
        RESULTS / "speed.md": benchmark.speed_page(run),
        RESULTS / "overhead.md": benchmark.overhead_page(run),
        RESULTS / "hunt.md": hunt.page(list(grid.grid()), judge.read(STORED / "hunt.jsonl")),
        WINS_FILE: [benchmark.wins_json(run)],
    }
    readme = ROOT / "README.md"
    whole = {path: "\n".join(lines) + "\n" for path, lines in pages.items()}
    return whole | {readme: models.in_readme(readme.read_text())}


def main() -> None:
    for path, text in texts().items():
        path.write_text(text)
    run = json.loads((STORED / "speed.json").read_text())
    speed_chart.draw(run, RESULTS / "speed.svg")
    print("The README's figures of speed:", *decode_tables.headline(run), sep="\n")


if __name__ == "__main__":
    main()
