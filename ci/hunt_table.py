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

`make hunt` writes this section. It holds {count} seeded layouts, each run on one {devices},
with vLLM {vllm}'s real kernels, by [`moepad prove`'s method](check.md#how-prove-measures).
*Refused* stops before any weight is read, *crashed* stops later, and *wrong* gives no error at all.
The kernel is the one that ran with the plugin; `tests/stored/hunt.jsonl` names it for each layout.

`auto` picks from Humming, DeepGEMM and FlashInfer, as in the official image. A chosen kernel other
than those last two ran with `VLLM_USE_DEEP_GEMM=0`. FlashInfer's kernels for 4-bit weights have not
run; by vLLM's priorities, `auto` picks none of them on Hopper."""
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
        gpu = "a100" if point.as_on_ampere else row["device"]
        return check(folder, point.flags, gpu=gpu, vllm=row["vllm"], env=point.env)


def _findings(point: Point, report: Report) -> tuple[Finding, ...]:
    """The hunt builds neither attention nor the vocabulary, and an MLP only where it says so."""
    left_out = set(WHOLE_MODEL) - ({PAD_DENSE} if point.layer != "experts" else set())
    return tuple(each for each in report.findings if each.id not in left_out)


def _verdict(point: Point, row: Row) -> Verdict:
    report = _check(point, row)
    own = _findings(point, report)
    return report.result._replace(findings=own).verdict if report.result else report.verdict


def _other_kernel(point: Point, row: Row) -> str:
    """The kernel that `check` expects for the experts, unless that one ran."""
    result = _check(point, row).result
    layer = result and (result.aligned or result.layer)
    if not layer or point.layer != "experts":
        return ""
    expected = layer.built.kernel.name
    ran = row["kernel"].partition(",")[0].upper()
    return "" if any(word in ran for word in expected.split("_")) else expected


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
        if plugin == "right" and (other := _other_kernel(point, sides["plugin"])):
            yield f"{point.id}: check expects {other}, and {sides['plugin']['kernel']} ran"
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


def _section(point: Point) -> str:
    if point.layer != "experts":
        return "Shared experts and dense MLPs"
    if point.fast:
        return "Experts under `fast`, the integers with Humming hidden"
    if point.uneven:
        return "Experts on EP ranks that do not divide them"
    return f"Experts on {'the default kernels' if point.backend == 'auto' else 'a chosen kernel'}"


def _kernel(row: Row) -> str:
    """The class of experts; or a linear layer's kernels, if its method has any."""
    first, *rest = row["kernel"].split(", ")
    names = [name for name in rest if name.endswith("Kernel")] or [first]
    return " and ".join(re.sub("(Experts|(MM)?(Linear)?Kernel)", "", name) for name in names)


def _cells(rows: Sequence[dict[str, Row]]) -> str:
    tallies = [Counter(outcome(row[side]) for row in rows) for side in ("stock", "plugin")]
    cells = [
        ", ".join(f"{n} {word}" for word, n in sorted(t.items(), key=lambda i: i[0] != "right"))
        for t in tallies
    ]
    errors = [row["plugin"]["max_error"] for row in rows if row["plugin"]["kind"] == "ok"]
    return " | ".join((str(len(rows)), *cells, f"{max(errors):.1%}" if errors else ""))


def page(points: Sequence[Point], results: Results) -> Iterator[str]:
    rows = [results[point.id] for point in points]
    cards = sorted({re.findall(r"\b[A-Z]+\d+\w*", row["plugin"]["device"])[0] for row in rows})
    yield _HEAD.format(count=len(rows), devices=" or ".join(cards), **rows[0]["stock"])
    columns = "Layouts | Stock | With the plugin | Largest error when right"
    yield f"\n| Layers | {columns} |\n" + "|---" * 5 + "|"
    sections: dict[str, list[Point]] = {}
    for point in sorted(points, key=lambda point: point.fast):
        sections.setdefault(_section(point), []).append(point)
    for title, members in sections.items():
        yield f"| {title} | {_cells([results[point.id] for point in members])} |"
    yield f"| **All** | {_cells(rows)} |"
    for title, members in sections.items():
        yield f"\n### {title}\n\n| Format | Kernel | {columns} |\n" + "|---" * 6 + "|"
        groups: dict[tuple[str, str], list[dict[str, Row]]] = {}
        for point in members:
            kernel = _kernel(results[point.id]["plugin"]) or f"none (`{point.backend}`)"
            groups.setdefault((point.format, kernel), []).append(results[point.id])
        for (format, kernel), own in sorted(groups.items()):
            yield f"| {format} | {kernel} | {_cells(own)} |"
    yield "\n### What the plugin leaves\n"
    yield "| Finding of `moepad check` | Layouts | Such as |\n|---|---|---|"
    left: dict[str, list[str]] = {}
    for point in points:
        if outcome(row := results[point.id]["plugin"]) != "right":
            ids = [
                f.id for f in _check(point, row).findings if f.severity == "error" and not f.handled
            ]
            left.setdefault(f"`{ids[0]}`" if ids else "None", []).append(point.id)
    for finding, ids in sorted(left.items()):
        yield f"| {finding} | {len(ids)} | `{ids[0]}` |"
