"""Writes up a run of the benchmark on Hopper: the manual's tables, the chart, and the advice."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bench_commands
import speed_chart
from pages import rewrite_section

from moepad.bench import speed, tables
from moepad.bench.layouts import TOKENS
from moepad.bench.speed import Timed
from moepad.preflight.findings.win import Win

ROOT = Path(__file__).resolve().parent.parent
STORED = ROOT / "tests/stored/speed.json"
ADVICE = ROOT / "moepad/preflight/findings/measured.py"
Run = dict[str, Any]


def page(run: Run) -> Iterator[str]:
    versions = run["versions"]
    yield "## Results\n\n`make bench` writes this section. All of it is from an"
    yield f"{run['device']} with vLLM {versions['vllm']}, torch {versions['torch']}"
    yield f"and FlashInfer {versions['flashinfer']}."
    yield from speed.tables(run["alignment"])


def costs(run: Run) -> Iterator[str]:
    yield "## Times\n"
    yield "`make bench` writes this section, from the same run as [speed.md](speed.md#results):"
    yield from tables.lines({key: value for key, value in run.items() if key != "alignment"})
    yield from bench_commands.tables(run["commands"])


def drift(before: Run, run: Run) -> str:
    """How well a run repeats the stored one, in the times of the experts that both have."""
    earlier = {Timed(entry).title: entry for entry in before["alignment"]}
    changes = sorted(
        abs(us / old - 1)
        for timed in map(Timed, run["alignment"])
        if timed.title in earlier
        for key in ("us", "uniform_us")
        for tokens, times in timed.entry[key].items()
        for variant, us in times.items()
        if us and (old := earlier[timed.title][key].get(tokens, {}).get(variant))
    )
    return (
        f"Against the stored run on an {before['device']}, half of {len(changes)} times are within "
        f"{changes[len(changes) // 2]:.1%}, 95% within {changes[len(changes) * 19 // 20]:.1%}, "
        f"and all within {changes[-1]:.1%}."
    )


def _changes(timed: Timed) -> Iterator[tuple[tuple[str, ...], str, str]]:
    """The first fields of a Win, then the variant that it is about and the one that it replaces."""
    kernels, widths = timed.entry["backends"], timed.entry["widths"]
    slow = kernels["default"] == "TRITON" and widths["default"] % 128
    states = {"default": "slow" if slow else "plain"} | ({"fast": "fast"} if timed.acts else {})
    for rival, state in states.items():
        now = (timed.format, kernels[rival], state)
        for variant in kernels.keys() & set(speed.EP):
            yield (*now, "ep", kernels[variant]), variant, rival
        if timed.acts and rival == "default":
            moves = any(own["fast"] != own["default"] for own in (kernels, widths))
            yield (*now, "columns" if moves else "tiles", kernels["fast"]), "fast", rival


def wins(run: Run) -> Iterator[Win]:
    """A change counts at a batch size only if it won there on every layer of its kind."""
    kinds: dict[tuple[str, ...], list[tuple[Timed, str, str]]] = {}
    for timed in map(Timed, run["alignment"]):
        for key, variant, rival in _changes(timed):
            kinds.setdefault(key, []).append((timed, variant, rival))
    for (format, kernel, state, change, new), layers in sorted(kinds.items()):
        won = [n for n in TOKENS if all(n in t.wins(a, b) for t, a, b in layers)]
        lost = [n for n in TOKENS if all(n in t.wins(b, a) for t, a, b in layers)]
        if gains := [ratio for t, a, b in layers for ratio in t.ratios(a, [b], won)]:
            gain = " to ".join(dict.fromkeys(f"{end(gains):.1f}" for end in (min, max)))
            yield Win(format, kernel, state, change, new, gain, speed.spans(won), speed.spans(lost))


def advice(run: Run) -> str:
    rows = "".join(f"    Win({json.dumps(win)[1:-1]}),\n" for win in wins(run))
    card = run["device"].removeprefix("NVIDIA ").partition(" ")[0]
    return (
        '"""What won in the benchmark. `make bench` writes this file."""\n\n'
        "# fmt: off\n# ruff: noqa: E501\n\n"
        "from moepad.preflight.findings.win import Win\n\n"
        f'CARD = "{card}"\nWINS = (\n{rows})\n'
    )


def main(file: Path) -> None:
    run = json.loads(file.read_text())
    if "alignment" not in run or "(sm_90)" not in run["device"]:
        print("The docs keep their times, which are from Hopper.")
        return
    print(drift(json.loads(STORED.read_text()), run))
    STORED.write_text(json.dumps(run) + "\n")
    ADVICE.write_text(advice(run))
    rewrite_section(ROOT / "docs/speed.md", page(run))
    rewrite_section(ROOT / "docs/cost.md", costs(run))
    speed_chart.draw(run, ROOT / "docs/speed.svg")
    print(*speed_chart.headline(run), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
