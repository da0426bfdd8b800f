"""Reports as JUnit XML, and several of them as one Markdown table."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from moepad.harness.lanes import LANES, NO_LANE, Lane
from moepad.harness.results import FAILED, SCHEMA, SKIPPED, VERDICTS, CaseResult, LaneReport
from moepad.shared.errors import BadInputError
from moepad.shared.text import one_line, printable

_MOST_BYTES = 16 * 2**20
_INCOMPLETE = ("the run finished", "the report is incomplete: the run had not finished")


def markdown_text(text: object) -> str:
    return re.sub(r"([\\|*_`<>\[\]~$&])", r"\\\1", one_line(text))


def junit(report: LaneReport) -> str:
    suite = ElementTree.Element(
        "testsuite",
        name=f"moepad.{report.lane}",
        tests=str(len(report.cases)),
        failures=str(sum(case.verdict == FAILED for case in report.cases)),
        skipped=str(sum(not case.ran for case in report.cases)),
    )
    facts = {"lane": report.lane, "device": report.device, "stand_ins": "; ".join(report.stand_ins)}
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in {**facts, **report.versions}.items():
        ElementTree.SubElement(properties, "property", name=name, value=value or "none")
    for case in report.cases:
        classname = f"{report.lane}.{case.fix}"
        test = ElementTree.SubElement(
            suite, "testcase", classname=classname, name=case.id, time=str(case.seconds)
        )
        if case.verdict == FAILED:
            failure = ElementTree.SubElement(test, "failure", message=printable(case.reason))
            failure.text = printable(case.log)
        elif not case.ran:
            ElementTree.SubElement(test, "skipped", message=f"{case.verdict}: {case.reason}")
        elif case.stock and case.fixed:
            text = f"{case.verdict}\nstock: {case.stock.detail}\nfixed: {case.fixed.detail}"
            ElementTree.SubElement(test, "system-out").text = printable(text)
    if not report.complete or not any(case.ran for case in report.cases):
        # A suite of nothing but passes and skips shows as green.
        name, message = ("any case ran", "no case ran") if report.complete else _INCOMPLETE
        test = ElementTree.SubElement(suite, "testcase", classname=report.lane, name=name)
        ElementTree.SubElement(test, "error", message=message)
        suite.attrib |= {"tests": str(len(report.cases) + 1), "errors": "1"}
    for element in suite.iter():
        element.attrib = {name: printable(value) for name, value in element.attrib.items()}
    ElementTree.indent(suite)
    return ElementTree.tostring(suite, encoding="unicode", xml_declaration=True) + "\n"


def read_json(path: Path) -> dict[str, Any]:
    """The --json output of one of our commands."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
        data = json.loads(raw) if len(raw) <= _MOST_BYTES else None
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{path} is not JSON: {error}") from None
    if len(raw) > _MOST_BYTES:
        raise BadInputError(f"{path} is over 16 MiB, too large for a report")
    if not isinstance(data, dict) or "schema" not in data:
        raise BadInputError(f"{path} is not a moepad report: it has no `schema`")
    if data["schema"] != SCHEMA:
        raise BadInputError(f"{path} has schema {data['schema']!r}; this moepad reads {SCHEMA}")
    return data


def read_report(path: Path) -> LaneReport:
    data = read_json(path)
    try:
        report = LaneReport.from_json(data)
        for case in report.cases:
            if case.verdict not in VERDICTS:
                raise ValueError(f"unknown verdict {case.verdict!r}")
        if report.lane not in (*LANES, NO_LANE):
            raise ValueError(f"unknown lane {report.lane!r}")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise BadInputError(f"{path} is not a report of `moepad verify`: {cause}") from None
    return report


def _cell(lane: str, case: CaseResult | None) -> str:
    if case is None:
        return "_not run_"
    if case.verdict in SKIPPED:
        reason = f": {markdown_text(case.reason)}" if case.verdict == "not run" else ""
        return f"_{case.verdict}{reason}_"
    real = Lane(lane).real and not case.stand_ins
    return (
        f"**{case.verdict}** (real)"
        if real
        else f"{case.verdict} ({markdown_text(case.evidence or 'stood in')})"
    )


def markdown(reports: Sequence[LaneReport]) -> str:
    """A column for each report, and one of "not run" for each hardware lane that has none."""
    absent = [n for n in ("b200", "mi355x") if all(r.lane != n for r in reports)]
    columns = [(r.lane, {case.id: case for case in r.cases}) for r in reports]
    columns += [(name, {}) for name in absent]
    fixes = {case.id: case.fix for report in reports for case in report.cases}
    heads = [r.lane if r.complete else f"{r.lane} (INCOMPLETE)" for r in reports]
    rows = [["Case", "Fix", *heads, *absent], ["---"] * (len(columns) + 2)]
    for case_id, fix in fixes.items():
        cells = (_cell(lane, cases.get(case_id)) for lane, cases in columns)
        rows.append([markdown_text(case_id), markdown_text(fix), *cells])
    lines = [*(f"| {' | '.join(row)} |" for row in rows), ""]
    for report in reports:
        versions = ", ".join(f"{name} {v or 'none'}" for name, v in report.versions.items())
        facts = (
            f"{report.device}; {versions}. Stood in: {'; '.join(report.stand_ins) or 'nothing'}."
        )
        lines.append(f"- **{report.lane}**: {markdown_text(facts)}")
        if not report.complete:
            lines.append("  - **INCOMPLETE**: the run had not finished, so this is no pass.")
        lines += [
            f"  - {FAILED} {markdown_text(case.id)}: {markdown_text(case.reason[:300])}"
            for case in report.cases
            if case.verdict == FAILED
        ]
    lines += [f"- **{name}**: no report; this lane has not run." for name in absent]
    return "\n".join(lines) + "\n"
