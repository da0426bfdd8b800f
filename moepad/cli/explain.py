"""`moepad explain`."""

import gzip
import io
import zlib
from contextlib import suppress
from typing import BinaryIO, cast

from moepad.cli import arguments, output
from moepad.cli.check_text import finding_lines
from moepad.preflight.explain import Checked, Explanation, explain
from moepad.preflight.inputs.files import standard_input
from moepad.preflight.inputs.gpus import UnknownGpuError, resolve_gpu
from moepad.preflight.releases import resolve_release
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError


def _parser() -> arguments.Parser:
    parser = arguments.Parser(
        prog="moepad explain",
        description="Names the padding fault in a vLLM server's log. Where the log has vLLM's "
        "version and arguments, it also runs `check` on them.",
        epilog="Exit codes: 1 a fault was found; 2 bad input; 3 nothing in the log matches.",
    )
    add = parser.add_argument
    add("log", metavar="LOG", help="text or JSON lines, which may be gzipped; - is stdin")
    add("--gpu", metavar="NAME", help="the server's GPU, which its log seldom names")
    add("--vllm", metavar="VERSION", help="default: the log's")
    add("--model", help="a folder, a config.json or a Hub id, if the log's path is not here")
    add("--json", action="store_true")
    return parser


class _Unpacked(io.RawIOBase):
    """A gzip as far as it goes: a pod that is killed leaves one without its end."""

    def __init__(self, file: BinaryIO) -> None:
        self._gzip = gzip.GzipFile(fileobj=file)

    def read(self, size: int = -1) -> bytes:
        try:
            return self._gzip.read1(size)
        except EOFError:
            if not self._gzip.tell():
                raise
        output.progress("moepad explain: the gzip is cut short, so it was read up to the cut")
        return b""


def _print_start(start: Checked) -> None:
    of = f" of {start.pod}" if start.pod else ""
    said = start.report.summary if start.report else f"did not run: {start.not_checked}"
    print(output.wrapped(said, f"Check{of}: ", 7))
    if start.report and (price := start.report.price):
        print(output.wrapped(str(price), "Price: ", 7))
    if start.earlier:
        said = f"an earlier start{of} had {', '.join(start.earlier)}. Only the latest is judged"
        print(output.wrapped(said, "Note: ", 6))


def _print(found: Explanation) -> None:
    ids = ", ".join(dict.fromkeys(each.finding.id for each in found.found))
    where = "the latest start" if any(start.earlier for start in found.starts) else "this log"
    said = ids or f"nothing in {where} matches a known padding fault"
    print(output.answer(said, found.exit_code), end="\n\n")
    for each in found.found:
        print(*finding_lines(each.finding, each.finding.severity), sep="\n")
        if each.pods:
            print(output.wrapped(", ".join(each.pods), f"{'':9}In: ", 13))
        evidence = each.evidence or "none, since `check` found it from the log's arguments"
        print(f"{'':9}Evidence: {evidence}")
        print(output.wrapped(each.cure, f"{'':9}Cure: ", 15), end="\n\n")
    for start in found.starts:
        _print_start(start)


def main(argv: list[str]) -> int:
    args = _parser().parse_all(argv)
    if args.vllm is not None:
        resolve_release(args.vllm)
    if args.gpu is not None:
        with suppress(UnknownGpuError):
            resolve_gpu(args.gpu)
    try:
        with open(standard_input().fileno() if args.log == "-" else args.log, "rb") as file:
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            log = cast(BinaryIO, _Unpacked(file)) if packed else file
            found = explain(log, gpu=args.gpu, vllm=args.vllm, model=args.model)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInputError(f"cannot read {plain(args.log, 200)}: {cause}") from None
    if args.json:
        output.print_json(found.to_json())
    else:
        _print(found)
    return found.exit_code
