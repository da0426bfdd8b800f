"""`moepad revert-check`."""

import argparse
import textwrap
from pathlib import Path

from moepad.audit.revert import RevertCheck, revert_check
from moepad.cli import output
from moepad.harness.report_formats import markdown_text
from moepad.shared.registry import FIX_IDS, load_fix
from moepad.shared.text import printable

_EVIDENCE = 900
"""Characters, enough for the names of a probe's kernels."""
_ANSWERS = {"pass": "Yes.", "fail": "No.", "unknown": "Unknown."}
_VERDICTS = {
    "redundant": "redundant on this vLLM",
    "safe-to-revert": "safe to revert",
    "keep": "keep it",
    "unknown": "unknown, so keep it",
}


def _print_text(check: RevertCheck) -> None:
    print(output.versions_line(check.versions))
    for checklist in check.checklists:
        print(f"\n{checklist.fix}: {_VERDICTS[checklist.verdict]}")
        print(output.wrapped(f"It can go when {load_fix(checklist.fix).retirement}.", "  ", 2))
        for question in checklist.questions:
            print(f"  {question.text} {_ANSWERS[question.result]}")
            for item in question.items:
                line = f"{item.text}: {textwrap.shorten(printable(item.evidence), _EVIDENCE)}"
                print(output.wrapped(line, f"    {item.result:<9}", 13))
    print("\nSteps")
    for number, step in enumerate(check.steps, 1):
        print(output.wrapped(step, f"  {number}. ", 5))


def _print_markdown(check: RevertCheck) -> None:
    print(f"## Revert checklist\n\n{markdown_text(output.versions_line(check.versions))}")
    for checklist in check.checklists:
        print(f"\n### `{checklist.fix}`: {_VERDICTS[checklist.verdict]}")
        for question in checklist.questions:
            print(f"\n{question.text} **{_ANSWERS[question.result]}**\n")
            for item in question.items:
                tick = "x" if item.result == "pass" else " "
                evidence = markdown_text(item.evidence[:_EVIDENCE])
                print(f"- [{tick}] {markdown_text(item.text)} (**{item.result}**: {evidence})")
    print("\n### Steps\n", *(f"- [ ] {markdown_text(step)}" for step in check.steps), sep="\n")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="moepad revert-check",
        description="Runs the checklist that says whether a fix may be removed.",
    )
    add = parser.add_argument
    add("fix", nargs="?", metavar="FIX", help=f"{', '.join(FIX_IDS)} (default: all)")
    add("--dockerfile", type=Path, help="the Dockerfile whose AITER_BRANCH built this image")
    add("--baseline", type=Path, metavar="FILE", help="this command's --json on a known-bad AITER")
    add("--repeat", type=output.count, metavar="N", help="runs of the AITER probe")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true")
    formats.add_argument("--markdown", action="store_true", help="a tick list for a pull request")
    args = parser.parse_args(argv)
    output.clean_up_on_sigterm()
    check = revert_check(args.fix, args.dockerfile, args.baseline, args.repeat)
    if args.json:
        output.print_json(check.as_json())
    elif args.markdown:
        _print_markdown(check)
    else:
        _print_text(check)
    return check.exit_code
