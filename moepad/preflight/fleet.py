"""Many deployments, each on several GPUs and releases. One's bad input costs no other's verdict."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

from moepad.preflight.api import UNNAMED_GPU, judge
from moepad.preflight.findings.report import Report
from moepad.preflight.inputs.command import command_of
from moepad.preflight.inputs.files import MAX_BYTES, Json, read_bytes
from moepad.preflight.inputs.gpus import UnknownGpuError, resolve_gpu
from moepad.preflight.inputs.manifests import read_manifest
from moepad.preflight.inputs.place import Launch, Place
from moepad.preflight.inputs.source import load_config
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError, CommandError, Exit, UndeterminedError


class Row(NamedTuple):
    name: str
    report: Report
    """If there is an `error`, it only says that."""
    error: CommandError | None = None

    def exit_code(self, strict: bool = False) -> Exit:
        if self.error:
            return self.error.exit_code
        return self.report.strict_exit_code if strict else self.report.exit_code

    @property
    def verdict(self) -> str:
        return "bad-input" if isinstance(self.error, BadInputError) else self.report.verdict.value

    def to_json(self) -> Json:
        return {"name": self.name, **self.report.to_json(), "verdict": self.verdict}


def worst_exit(rows: Iterable[Row], strict: bool = False) -> Exit:
    codes = {row.exit_code(strict) for row in rows}
    ranked = (Exit.PROBLEM, Exit.BAD_INPUT, Exit.UNDETERMINED)
    return next((code for code in ranked if code in codes), Exit.FINE)


def read_launches(paths: Sequence[str], env: Mapping[str, str]) -> list[Launch]:
    """`-` is the standard input."""
    found = []
    for path in paths:
        name, place = ("stdin" if path == "-" else plain(path, 200)), Place(env, Path(path).parent)
        try:
            data = sys.stdin.buffer.read(MAX_BYTES + 1) if path == "-" else read_bytes(Path(path))
            if len(data) > MAX_BYTES:
                raise BadInputError(f"{name} is over 16 MiB")
            launches = read_manifest(data, name, place)
        except BadInputError as error:
            launches = [Launch((), place, problem=str(error))]
        found += [each._replace(name=f"{name} {plain(each.name)}".strip()) for each in launches]
    if not found:
        raise BadInputError(f"found no `vllm serve` in {plain(', '.join(paths), 200)}")
    return found


def _local_gpu() -> str:
    try:
        return resolve_gpu(None).name
    except UnknownGpuError as error:
        return error.name
    except UndeterminedError:
        return UNNAMED_GPU


def _labelled(label: str) -> str:
    try:
        resolve_gpu(label)
    except BadInputError:
        return UNNAMED_GPU
    except UnknownGpuError:
        pass
    return label


def check_all(
    launches: Iterable[Launch],
    gpus: Sequence[str] = (),
    releases: Sequence[str] = (),
    count: int | None = None,
) -> Iterator[Row]:
    """`gpus` and `releases` outrank what a manifest says."""
    versions: Sequence[str | None] = releases or (None,)
    local_gpu = cache(_local_gpu)
    configs: dict[tuple[str, str | None], Json | CommandError] = {}

    def load(model: str, revision: str | None) -> Json:
        source = (model, revision)
        if source not in configs:
            try:
                configs[source] = load_config(*source)
            except CommandError as error:  # Kept, since an unreachable Hub is slow to say so.
                configs[source] = error
        found = configs[source]
        if isinstance(found, CommandError):
            raise found
        return found

    for launch in launches:
        place = launch.place
        own = [*map(_labelled, place.gpus)] or [UNNAMED_GPU if place.in_cluster else local_gpu()]
        for gpu, release in product(gpus or own, versions):
            try:
                yield Row(launch.name, judge(command_of(launch), gpu, release, count, load))
            except CommandError as error:
                yield Row(launch.name, Report(launch.name, unreadable=str(error)), error)
