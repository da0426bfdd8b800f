"""`moepad report`."""

from pathlib import Path

from moepad.cli import arguments
from moepad.harness import report_formats
from moepad.shared.errors import Exit, worst


def main(argv: list[str]) -> int:
    parser = arguments.Parser(
        prog="moepad report",
        description="Merges the output of `moepad verify --json` into one Markdown table. "
        f"Exits {Exit.PROBLEM:d} if a case failed, and {Exit.UNDETERMINED:d} if a lane ran none "
        "or did not finish.",
    )
    parser.add_argument("reports", nargs="+", type=Path, metavar="REPORT.json")
    reports = [report_formats.read_report(path) for path in parser.parse_all(argv).reports]
    print(report_formats.markdown(reports), end="")
    return worst(report.exit_code for report in reports)
