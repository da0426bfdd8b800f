"""`moepad revert-check`."""

import argparse
import os
import re
import textwrap
from pathlib import Path

from moepad.audit.checklist import Checklist
from moepad.audit.deployment import deployment_check
from moepad.audit.revert import RevertCheck, revert_check
from moepad.cli import arguments, output
from moepad.harness.report_formats import markdown_text
from moepad.preflight.inputs.command import read_command
from moepad.shared.errors import BadInputError, Exit
from moepad.shared.registry import FIX_IDS, RETIRED_IDS, load_fix
from moepad.shared.text import printable

_BRIEF = 200
_EVIDENCE = 900
"""Characters, enough for the names of a probe's kernels."""
_ANSWERS = {"pass": "Yes.", "fail": "No.", "unknown": "Unknown."}
_VERDICTS = {
    "redundant": "redundant on this vLLM",
    "safe-to-revert": "safe to revert",
    "not-needed": "this deployment does not need it",
    "keep": "keep it",
    "unknown": "unknown, so keep it",
}


def _reason(checklist: Checklist, length: int) -> str:
    if (item := checklist.reason) is None:
        return ""
    evidence = textwrap.shorten(printable(item.evidence), length)
    if checklist.questions[0].id == "not-needed":
        return evidence
    return f"{'not so' if item.result == 'fail' else 'not shown'}: {item.text} ({evidence})"


def _answer(check: RevertCheck) -> str:
    """The answer, with the one reason that decides it."""
    deciding = [each for each in check.checklists if each.exit_code == check.exit_code]
    first, others = deciding[0], len(deciding) - 1
    if check.exit_code == Exit.FINE:
        return "every fix may go" if others else f"{first.fix} may go: {_VERDICTS[first.verdict]}"
    fixes = f"{first.fix} and {others} more" if others else first.fix
    if check.exit_code == Exit.UNDETERMINED:
        return f"cannot tell, so keep {fixes}. Why: {_reason(first, _EVIDENCE)}"
    return f"keep {fixes}. Why: {_reason(first, _BRIEF)}"


def _print_checklist(checklist: Checklist) -> None:
    print(f"\n{checklist.fix}: {_VERDICTS[checklist.verdict]}")
    print(output.wrapped(f"It can go when {load_fix(checklist.fix).retirement}.", "  ", 2))
    for question in checklist.questions:
        print(f"  {question.text} {_ANSWERS[question.result]}")
        for item in question.items:
            line = f"{item.text}: {textwrap.shorten(printable(item.evidence), _EVIDENCE)}"
            print(output.wrapped(line, f"    {item.result:<9}", 13))


def _print_text(check: RevertCheck, verbose: bool) -> None:
    print(output.answer(_answer(check), check.exit_code))
    print(output.versions_line(check.versions))
    if verbose or len(check.checklists) == 1:
        for checklist in check.checklists:
            _print_checklist(checklist)
    else:
        print()
        for checklist in check.checklists:
            line = "; ".join(filter(None, (_VERDICTS[checklist.verdict], _reason(checklist, 120))))
            print(output.wrapped(line, f"{checklist.fix:<24}", 24))
    print("\nSteps")
    for number, step in enumerate(check.steps, 1):
        print(output.wrapped(step, f"  {number}. ", 5))


def _print_markdown(check: RevertCheck) -> None:
    print(f"## Revert checklist\n\n**Result:** {markdown_text(_answer(check))}")
    print(f"\n{markdown_text(output.versions_line(check.versions))}")
    for checklist in check.checklists:
        print(f"\n### `{checklist.fix}`: {_VERDICTS[checklist.verdict]}")
        for question in checklist.questions:
            print(f"\n{question.text} **{_ANSWERS[question.result]}**\n")
            for item in question.items:
                tick = "x" if item.result == "pass" else " "
                evidence = markdown_text(item.evidence[:_EVIDENCE])
                print(f"- [{tick}] {markdown_text(item.text)} (**{item.result}**: {evidence})")
    print("\n### Steps\n", *(f"- [ ] {markdown_text(step)}" for step in check.steps), sep="\n")


def _parser() -> arguments.Parser:
    parser = arguments.Parser(
        prog="moepad revert-check",
        usage="%(prog)s [FIX] [MODEL [vllm serve flags] | COMMAND] [options]",
        description="Says whether a fix may be removed: from this install, by running its "
        "checklist; or, given a model and its flags, from that one deployment. "
        f"FIX is one of {', '.join(FIX_IDS)} (default: all).",
        epilog="Exit codes: 0 it may go; 1 keep it; 2 bad input; 3 not established, so keep it.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--gpu", metavar="NAME", help="with a model (default: this machine's)")
    add("--vllm", metavar="VERSION", help="with a model (default: the installed one)")
    add("--dockerfile", type=Path, help="the Dockerfile whose AITER_BRANCH built this image")
    add("--baseline", type=Path, metavar="FILE", help="this command's --json on a known-bad AITER")
    add("--repeat", type=arguments.count, metavar="N", help="runs of the AITER probe")
    add("--verbose", action="store_true", help="show every fix's checklist")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true")
    formats.add_argument("--markdown", action="store_true", help="a tick list for a pull request")
    return parser


def _check(args: argparse.Namespace, words: list[str]) -> RevertCheck:
    first = "".join(words[:1])
    # A lone word that is neither a path nor a Hub id was meant for a fix.
    lone = len(words) == 1 and re.fullmatch(r"\w[\w-]*", first) and not os.path.exists(first)
    fix_id = words.pop(0) if lone or first in (*FIX_IDS, *RETIRED_IDS) else None
    if not words:
        if args.gpu or args.vllm:
            raise BadInputError("--gpu and --vllm need a model")
        output.clean_up_on_sigterm()
        given = (args.dockerfile, args.baseline, args.repeat)
        return revert_check(fix_id, *given, output.case_progress)
    if args.dockerfile or args.baseline or args.repeat:
        raise BadInputError("--dockerfile, --baseline and --repeat take no model")
    return deployment_check(fix_id, read_command(None, words, None), args.gpu, args.vllm)


def main(argv: list[str]) -> int:
    args, words = arguments.split_ours(_parser(), argv)
    check = _check(args, words)
    if args.json:
        output.print_json(check.as_json())
    elif args.markdown:
        _print_markdown(check)
    else:
        _print_text(check, args.verbose)
    return check.exit_code
