"""Reports on disk, which a reader finds whole at any moment."""

import argparse
import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from moepad.cli import output
from moepad.harness import report_formats
from moepad.harness.lanes import NO_LANE
from moepad.harness.results import LaneReport
from moepad.shared.errors import Exit


def _replace(path: Path, text: str) -> None:
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    if os.access(path.parent, os.W_OK) and not os.path.ismount(path):
        try:
            draft.write_text(text, encoding="utf-8")
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            with suppress(OSError):  # a file that is mounted by itself cannot be replaced
                draft.replace(path)
                return
        finally:
            draft.unlink(missing_ok=True)
    path.write_text(text, encoding="utf-8")


class ReportFiles:
    """A file that cannot be written is named at the end, and stops neither the run nor the
    others."""

    def __init__(self, junit: Path | None, as_json: Path | None = None) -> None:
        renderers: list[tuple[Path | None, Callable[[LaneReport], str]]] = [
            (junit, report_formats.junit),
            (as_json, lambda report: json.dumps(report.as_json(), indent=2) + "\n"),
        ]
        self._files = [(path, render) for path, render in renderers if path]
        for path, _ in self._files:
            output.check_writable(path)

    @classmethod
    def begin(cls, argv: Sequence[str], *flags: str, abbreviated: bool = False) -> "ReportFiles":
        """Opens the files that those flags name, the JUnit one first. It replaces what an earlier
        run left in them before anything else can fail, or that could pass for this run's result."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=abbreviated)
        for flag in flags:
            parser.add_argument(flag, type=Path, nargs="?")
        files = cls(*vars(parser.parse_known_args(argv)[0]).values())
        files.update(LaneReport(NO_LANE, "nothing was measured", 0, {}, [], complete=False))
        return files

    def update(self, report: LaneReport, last: bool = False) -> list[str]:
        """A pipe or a device gets only the last. Returns what went wrong."""
        problems = []
        for path, render in self._files:
            try:
                stream = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
                if not stream and (path.is_file() or not path.exists()):
                    _replace(path, render(report))
                elif last:
                    path.write_text(render(report), encoding="utf-8")
            except OSError as error:
                problems.append(f"cannot write {path}: {error.strerror}")
        return problems

    def finish(self, command: str, report: LaneReport, code: Exit) -> Exit:
        """`code`, unless it would hide that a file is missing."""
        problems = self.update(report, last=True)
        for problem in problems:
            output.progress(f"moepad {command}: {problem}")
        return Exit.BAD_INPUT if problems and code != Exit.PROBLEM else code
