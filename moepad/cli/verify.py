"""`moepad verify`."""

import shlex
import sys
import textwrap
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from moepad.cli import arguments, output
from moepad.cli.report_files import ReportFiles
from moepad.harness import lanes
from moepad.harness.results import FAILED, CaseResult, LaneReport, Outcome
from moepad.matrix import cases
from moepad.matrix.verify import LaneRun, report_so_far, verify
from moepad.shared.errors import BadInputError, Exit, UndeterminedError
from moepad.shared.registry import FIX_IDS
from moepad.shared.text import one_line, printable

_ROW = "{:>5} {:<26} {:<15} {:<9} {:<36} {}"


def _parser() -> arguments.Parser:
    parser = arguments.Parser(
        prog="moepad verify",
        description="Runs each case, stock and with the plugin, against an unpadded reference.",
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="CASE|FIX", help="only these cases, or those of these fixes")
    add("--lane", choices=lanes.LANES, help="default: the most real lane that this machine has")
    add("--repeat", type=arguments.count, metavar="N", help="runs of each NaN case (hardware: 20)")
    add("--timeout", type=arguments.seconds, metavar="S", help="deadline for each side of a case")
    add("--serve", action="store_true", help="also start whole `vllm serve` runs")
    add("--model", help="with --serve on b200 or mi355x: serve this real checkpoint")
    add("--serve-args", default="", metavar="FLAGS", help="with --model: more `vllm serve` flags")
    add("--list", action="store_true", help="list the cases and stop")
    add("--json", action="store_true", help="print the report as JSON; the table goes to stderr")
    add("--junit", type=Path, metavar="FILE", help="also write the report as JUnit XML")
    add("--output", type=Path, metavar="FILE", help="also write it as JSON, after every case")
    return parser


def _brief(side: Outcome | None) -> str:
    if side is None:
        return ""
    text = printable(side.detail).strip()
    if side.kind == "error":
        return "refused" if "RefusedError" in text else text.partition(": ")[2].partition(":")[0]
    pads = sorted({pad for _, pad in side.pads})
    return text.partition(" (")[0] + (f", pad {'/'.join(map(str, pads))}" if pads else "")


def _print_case(position: str, result: CaseResult, file: TextIO) -> None:
    stock = _brief(result.stock) or result.reason
    row = _ROW.format(
        position, result.id, result.verdict, result.evidence, stock, _brief(result.fixed)
    )
    print(row.rstrip(), file=file, flush=True)
    if result.verdict == FAILED:
        notes = [result.reason]
    else:
        sides = {"stock": result.stock, "fixed": result.fixed}
        notes = [f"{n}: {s.detail}" for n, s in sides.items() if s and s.kind == "error"]
    if result.fixed and result.fixed.answer:
        notes.append(f"fixed: {result.fixed.answer}")
    for note in notes:
        text = textwrap.shorten(printable(note), 600)
        print(output.wrapped(text, " " * 8, 10), file=file, flush=True)


def _print_summary(report: LaneReport, file: TextIO) -> None:
    counts = Counter(case.verdict for case in report.cases)
    if report.stand_ins:
        print(
            f"\nThe {report.lane} lane says nothing of a B200's or an MI355X's kernels.", file=file
        )
        print("Stood in:", *report.stand_ins, sep="\n  - ", file=file)
    for assumed in dict.fromkeys(case.assumes for case in report.cases if case.assumes):
        ids = ", ".join(case.id for case in report.cases if case.assumes == assumed)
        print(output.wrapped(f"Modelled on {assumed}: {ids}"), file=file)
    if in_turn := [case.id for case in report.cases if case.in_turn]:
        print(
            output.wrapped(f"Ranks ran in turn, and were summed: {', '.join(in_turn)}"), file=file
        )
    headline = {Exit.FINE: "PASSED", Exit.PROBLEM: FAILED}.get(
        report.exit_code, "NO CASE RAN" if report.complete else "INCOMPLETE"
    )
    tally = ", ".join(f"{n} {verdict}" for verdict, n in counts.items())
    line = f"{headline} on the {report.lane} lane: {tally}"
    print(
        "", output.coloured(line, report.exit_code) if file.isatty() else line, sep="\n", file=file
    )
    if report.exit_code == Exit.PROBLEM:
        print("--json and --junit hold the failing ranks' logs.", file=file)


def _run(plan: LaneRun, files: ReportFiles, file: TextIO) -> tuple[LaneReport, Exit]:
    """Whatever ends the run, the cases that had finished are in the report."""
    versions: dict[str, str | None] = {}
    results: list[CaseResult] = []

    def on_start(found: dict[str, str | None]) -> None:
        versions.update(found)
        with suppress(OSError):
            print(output.versions_line(found), end="\n\n", file=file)
            heads = ("case", "verdict", "kernel", "stock", "fixed")
            print(_ROW.format("", *heads), file=file, flush=True)

    def on_result(number: int, result: CaseResult) -> None:
        results.append(result)
        files.update(report_so_far(plan, versions, results))
        with suppress(OSError):
            _print_case(f"{number}/{len(plan.cases)}", result, file)

    files.update(report_so_far(plan, versions, results))
    try:
        report = verify(plan, on_result, on_start)
    except (UndeterminedError, KeyboardInterrupt) as error:
        interrupted = isinstance(error, KeyboardInterrupt)
        why = "interrupted" if interrupted else one_line(error)
        output.progress(f"moepad verify: {why}")
        report = report_so_far(plan, versions, results, why)
        return report, Exit.INTERRUPTED if interrupted else report.exit_code
    return report, report.exit_code


def main(argv: list[str]) -> int:
    runs = not {"--list", "--help", "-h"} & set(argv)
    files = ReportFiles.begin(argv if runs else [], "--junit", "--output", abbreviated=True)
    args = _parser().parse_all(argv)
    if args.list:
        ids = [c.id for c in cases.CASES if c.trained and c.fix in (args.names or FIX_IDS)]
        chosen = cases.select([*(args.names or FIX_IDS), *ids], True)
        listed = [{"id": c.id, "fix": c.fix, "ranks": c.ranks} for c in chosen]
        if args.json:
            output.print_json({"schema": 1, "cases": listed})
        else:
            print(*("{id:<26} {fix:<24} ranks: {ranks}".format(**c) for c in listed), sep="\n")
        return Exit.FINE
    try:
        serve_args = tuple(shlex.split(args.serve_args))
    except ValueError as error:
        raise BadInputError(f"--serve-args: {error}") from None
    plan = LaneRun.make(
        args.names, args.lane, args.repeat, args.timeout, args.serve, args.model, serve_args
    )
    file = sys.stderr if args.json else sys.stdout
    with suppress(OSError):
        print(f"Lane {plan.lane.name} on {plan.lane.device}", file=file)
        print(f"Loading vLLM for {len(plan.cases)} cases...", file=file, flush=True)
    output.clean_up_on_sigterm()
    report, code = _run(plan, files, file)
    code = files.finish("verify", report, code)
    if args.json:
        output.print_json(report.as_json())
    _print_summary(report, file)
    return code
