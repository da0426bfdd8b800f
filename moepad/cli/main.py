"""The `moepad` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from moepad.cli import output
from moepad.shared.errors import CommandError, Exit

# Each command's module has `main(argv) -> int` and loads only when it is the one asked for.
COMMANDS = {
    "check": "is this model, GPU and layout safe? (needs no vLLM and no weights)",
    "prove": "does this model, in this layout, compute right on this GPU?",
    "explain": "which padding fault is in this server's log?",
    "status": "is this install protected?",
    "verify": "run the test matrix, stock beside fixed, on the installed vLLM",
    "report": "merge verify's JSON reports into one Markdown table",
    "revert-check": "may a fix be removed?",
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("moepad", version("vllm-moepad"))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="moepad",
        description="Fixes for vLLM's MoE padding faults.",
        epilog="Exit codes: 0 fine, 1 a problem was found, 2 bad input, 3 could not be determined.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    return parser


def _drop_unwritten_output() -> None:
    """Discards what could not be written. Python would try again as it exits, and print a
    traceback."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _stand_in_for_closed_streams() -> None:
    """Points each closed stream at /dev/null, so that the exit code is still the answer. No file of
    ours may take a stream's number."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)
    sys.stdout = sys.stdout or open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = sys.stderr or open(2, "w", closefd=False)  # noqa: SIM115


def main(argv: Sequence[str] | None = None) -> int:
    args = list(sys.argv[1:] if argv is None else argv)
    _stand_in_for_closed_streams()
    command = _parser().parse_args([word.partition("=")[0] for word in args[:1]]).command
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        code: int = import_module(f"moepad.cli.{command.replace('-', '_')}").main(args[1:])
        sys.stdout.flush()
    except CommandError as error:
        output.progress(f"moepad {command}: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        print(f"moepad {command}: interrupted", file=sys.stderr)
        return Exit.INTERRUPTED
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            subject = error.filename or "cannot write its output"
            output.progress(f"moepad {command}: {subject}: {error.strerror or error}")
        _drop_unwritten_output()
        return Exit.UNDETERMINED
    return code
