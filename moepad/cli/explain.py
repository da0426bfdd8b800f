"""`moepad explain`."""

import argparse
import gzip
import sys
import zlib
from contextlib import suppress
from typing import BinaryIO, cast

from moepad.cli import output
from moepad.cli.check_text import finding_lines
from moepad.preflight.explain import Explanation, explain
from moepad.preflight.inputs.gpus import UnknownGpuError, resolve_gpu
from moepad.preflight.releases import resolve_release
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="moepad explain",
        description="Names the padding fault in a vLLM server's log. Where the log has vLLM's "
        "version and arguments, it also runs `check` on them.",
        epilog="Exit codes: 1 a fault was found; 2 bad input; 3 nothing in the log matches.",
    )
    add = parser.add_argument
    add("log", metavar="LOG", help="a file, which may be gzipped; - is stdin")
    add("--gpu", metavar="NAME", help="the server's GPU, which its log seldom names")
    add("--vllm", metavar="VERSION", help="default: the log's")
    add("--model", help="a folder, a config.json or a Hub id, if the log's path is not here")
    add("--json", action="store_true")
    return parser


def _print(found: Explanation) -> None:
    for each in found.found:
        print(*finding_lines(each.finding), sep="\n")
        evidence = each.evidence or "none, since `check` found it from the log's arguments"
        print(f"{'':9}Evidence: {evidence}")
        print(output.wrapped(each.cure, f"{'':9}Cure: ", 15), end="\n\n")
    said = found.report.summary if found.report else f"did not run: {found.not_checked}"
    print(output.wrapped(said, "Check: ", 7))
    if found.report and (price := found.report.price):
        print(output.wrapped(str(price), "Price: ", 7))
    ids = ", ".join(each.finding.id for each in found.found)
    print("Result:", ids or "nothing in this log matches a known padding fault")


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    if args.vllm is not None:
        resolve_release(args.vllm)
    if args.gpu is not None:
        with suppress(UnknownGpuError):
            resolve_gpu(args.gpu)
    try:
        with open(sys.stdin.fileno() if args.log == "-" else args.log, "rb") as file:
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            log = cast(BinaryIO, gzip.GzipFile(fileobj=file)) if packed else file
            found = explain(log, gpu=args.gpu, vllm=args.vllm, model=args.model)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInputError(f"cannot read {plain(args.log, 200)}: {cause}") from None
    if args.json:
        output.print_json(found.to_json())
    else:
        _print(found)
    return found.exit_code
