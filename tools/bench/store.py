"""Keeps a run of the benchmark on Hopper as the stored one, from which the pages are written."""

import json
import sys
from pathlib import Path
from typing import Any

from tools import STORED
from tools.bench.speed import Timed

BenchRun = dict[str, Any]


def drift(before: BenchRun, run: BenchRun) -> str:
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


def kept(before: BenchRun, run: BenchRun) -> BenchRun | None:
    """What is to be stored. A part of a run joins the stored one only if its card and libraries are
    the same, since the pages name those once."""
    if "memory" in run:
        return run if "alignment" in run and "(sm_90)" in run["device"] else None
    before_on, now_on = (
        (each["device"], *map(each["versions"].get, ("vllm", "torch", "flashinfer")))
        for each in (before, run)
    )
    return before | run if before_on == now_on else None


def main(file: Path) -> None:
    run, stored = json.loads(file.read_text()), STORED / "speed.json"
    before = json.loads(stored.read_text())
    if not (after := kept(before, run)):
        print("The stored run stays: a whole run must be from Hopper, and a part from its install.")
        return
    if "alignment" in run:
        print(drift(before, run))
    stored.write_text(json.dumps(after) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
