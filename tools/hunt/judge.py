"""Judges the hunt's results, and holds `moepad check` to them."""

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from moepad.preflight import Report, Verdict, check
from moepad.preflight.findings.finding import Finding
from moepad.shared.plan import PAD_DENSE, WHOLE_MODEL
from tools.hunt.grid import HuntLayout

SideResult = dict[str, Any]
HuntResults = dict[str, dict[str, SideResult]]
"""By layout, then by side."""
_KEPT = ("id", "side", "device", "vllm", "kind", "stage", "detail", "kernel", "max_error", "limit")


def read(file: Path) -> HuntResults:
    results: HuntResults = {}
    for row in map(json.loads, file.read_text().splitlines()):
        results.setdefault(row["id"], {})[row["side"]] = row
    return results


def keep(points: Sequence[HuntLayout], results: HuntResults, file: Path) -> None:
    """Stores the results without their logs, for the test that holds `check` to the hardware."""
    rows = (results[point.id][side] for point in points for side in ("stock", "plugin"))
    brief = (
        {key: row[key] for key in _KEPT} | {"detail": _words(row), "effects": list(row["effects"])}
        for row in rows
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in brief))


def _words(row: SideResult) -> str:
    return re.sub(r"\S*/\S+/\S+", "...", " ".join(row["detail"].split()))[:120]


def outcome(row: SideResult) -> str:
    if row["kind"] == "error":
        return "refused" if row["stage"] == "build" else "crashed"
    return {"ok": "right", "wrong": "wrong", "nan": "wrong"}.get(row["kind"], "not measured")


def checked(point: HuntLayout, row: SideResult) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(point.config))
        gpu = "a100" if point.as_on_ampere else row["device"]
        return check(folder, point.flags, gpu=gpu, vllm=row["vllm"], env=point.env)


def _findings(point: HuntLayout, report: Report) -> tuple[Finding, ...]:
    """The hunt builds neither attention nor the vocabulary, and an MLP only where it says so."""
    left_out = set(WHOLE_MODEL) - ({PAD_DENSE} if point.layer != "experts" else set())
    return tuple(each for each in report.findings if each.id not in left_out)


def _verdict(point: HuntLayout, row: SideResult) -> Verdict:
    report = checked(point, row)
    own = _findings(point, report)
    return report.result._replace(findings=own).verdict if report.result else report.verdict


def _other_kernel(point: HuntLayout, row: SideResult) -> str:
    """The kernel that `check` expects for the experts, unless that one ran."""
    result = checked(point, row).result
    layer = result and (result.aligned or result.layer)
    if not layer or point.layer != "experts":
        return ""
    expected = layer.built.kernel.name
    ran = row["kernel"].partition(",")[0].upper()
    return "" if any(word in ran for word in expected.split("_")) else expected


def problems(points: Sequence[HuntLayout], results: HuntResults) -> Iterator[str]:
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
        if point.fast and not (sides["plugin"]["effects"] or "decode" in sides["plugin"]["kernel"]):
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
