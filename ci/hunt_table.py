"""Judges the hunt's results, holds `moepad check` to them, and writes them up."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hunt_grid import Point

from moepad.preflight import Report, Verdict, check
from moepad.preflight.findings.finding import Finding
from moepad.shared.plan import PAD_DENSE, WHOLE_MODEL

Row = dict[str, Any]
Results = dict[str, dict[str, Row]]
"""By layout, then by side."""
_HEAD = """\
## The hunt

`make hunt` writes this section. It ran {count} seeded layouts on one {device},
with vLLM {vllm}'s real kernels, by [`moepad prove`'s method](check.md#how-prove-measures).
*Refused* stops before any weight is read, *crashed* stops later, and *wrong* gives no error at all.

| Format | `--moe-backend` | Layouts | Stock | With the plugin | Largest error when right |
|---|---|---|---|---|---|"""
_KEPT = ("id", "side", "device", "vllm", "kind", "stage", "detail", "kernel", "max_error", "limit")


def read(file: Path) -> Results:
    results: Results = {}
    for row in map(json.loads, file.read_text().splitlines()):
        results.setdefault(row["id"], {})[row["side"]] = row
    return results


def keep(points: Sequence[Point], results: Results, file: Path) -> None:
    """Without the logs, for the test that holds `check` to the hardware."""
    rows = (results[point.id][side] for point in points for side in ("stock", "plugin"))
    brief = (
        {key: row[key] for key in _KEPT} | {"detail": _words(row), "effects": list(row["effects"])}
        for row in rows
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in brief))


def _words(row: Row) -> str:
    return re.sub(r"\S*/\S+/\S+", "...", " ".join(row["detail"].split()))[:120]


def outcome(row: Row) -> str:
    if row["kind"] == "error":
        return "refused" if row["stage"] == "build" else "crashed"
    return {"ok": "right", "wrong": "wrong", "nan": "wrong"}.get(row["kind"], "not measured")


def _check(point: Point, row: Row) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(point.config))
        return check(folder, point.flags, gpu=row["device"], vllm=row["vllm"], env=point.env)


def _findings(point: Point, report: Report) -> tuple[Finding, ...]:
    """The hunt builds neither attention nor the vocabulary, and an MLP only where it says so."""
    left_out = set(WHOLE_MODEL) - ({PAD_DENSE} if point.layer != "experts" else set())
    return tuple(each for each in report.findings if each.id not in left_out)


def _verdict(point: Point, row: Row) -> Verdict:
    report = _check(point, row)
    own = _findings(point, report)
    return report.result._replace(findings=own).verdict if report.result else report.verdict


def problems(points: Sequence[Point], results: Results) -> Iterator[str]:
    for point in points:
        sides = results.get(point.id, {})
        if len(sides) < 2 or "not measured" in map(outcome, sides.values()):
            yield f"{point.id}: not measured"
            continue
        stock, plugin = outcome(sides["stock"]), outcome(sides["plugin"])
        if plugin == "wrong":
            yield f"{point.id}: silently wrong with the plugin"
        if plugin == "crashed":
            yield f"{point.id}: crashed with the plugin: {_words(sides['plugin'])}"
        if point.fast and not sides["plugin"]["effects"]:
            yield f"{point.id}: `fast` did not act"
        acted = sides["plugin"]["effects"] and not point.fast
        if stock == "right" and (plugin != "right" or acted):
            yield f"{point.id}: the plugin acted on a layout that stock vLLM runs right"
        measured = (
            Verdict.CLEAN
            if stock == "right"
            else Verdict.MENDED
            if plugin == "right"
            else Verdict.BROKEN
        )
        if (said := _verdict(point, sides["stock"])) is not measured:
            found = f"stock {stock}, plugin {plugin}: {_words(sides['plugin'])}"
            yield f"{point.id}: check says {said.value}; {found}"


def page(points: Sequence[Point], results: Results) -> Iterator[str]:
    yield _HEAD.format(count=len(points), **results[points[0].id]["stock"])
    groups: dict[tuple[str, str], list[dict[str, Row]]] = {}
    for point in points:
        groups.setdefault((point.format, point.backend), []).append(results[point.id])
    groups["**All**", ""] = [results[point.id] for point in points]
    for (format, backend), rows in groups.items():
        tallies = [Counter(outcome(row[side]) for row in rows) for side in ("stock", "plugin")]
        cells = [
            ", ".join(
                f"{n} {word}" for word, n in sorted(t.items(), key=lambda item: item[0] != "right")
            )
            for t in tallies
        ]
        errors = [row["plugin"]["max_error"] for row in rows if row["plugin"]["kind"] == "ok"]
        worst = f"{max(errors):.1%}" if errors else ""
        yield f"| {format} | {backend} | {len(rows)} | {' | '.join(cells)} | {worst} |"
    yield "\n### What the plugin leaves\n"
    yield "| Finding of `moepad check` | Layouts | Such as |\n|---|---|---|"
    left: dict[str, list[str]] = {}
    for point in points:
        if outcome(row := results[point.id]["plugin"]) != "right":
            ids = [
                f.id for f in _check(point, row).findings if f.severity == "error" and not f.handled
            ]
            left.setdefault(ids[0] if ids else "none", []).append(point.id)
    for finding, ids in sorted(left.items()):
        yield f"| `{finding}` | {len(ids)} | `{ids[0]}` |"
