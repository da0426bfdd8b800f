"""Many deployments, each on several GPUs and releases. One's bad input costs no other's verdict."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

from moepad.preflight.api import UNNAMED_GPU, judge
from moepad.preflight.errors import UnresolvedError
from moepad.preflight.findings.report import Report
from moepad.preflight.inputs.command import command_of
from moepad.preflight.inputs.compose import override_of
from moepad.preflight.inputs.files import MAX_BYTES, Json, read_bytes, standard_input
from moepad.preflight.inputs.gpus import UnknownGpuError, resolve_gpu
from moepad.preflight.inputs.manifests import read_manifest
from moepad.preflight.inputs.place import DRY_RUN, Launch, Place
from moepad.preflight.inputs.source import load_config
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError, CommandError, Exit, UndeterminedError


class NoServerError(CommandError):
    """A file that is only listed, so that nobody takes it for one that was judged."""

    exit_code = Exit.FINE

    def __init__(self) -> None:
        super().__init__("found no server in it")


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
        if isinstance(self.error, NoServerError):
            return "no-server"
        return "bad-input" if isinstance(self.error, BadInputError) else self.report.verdict.value

    def to_json(self) -> Json:
        return {"name": self.name, **self.report.to_json(), "verdict": self.verdict}


def worst_exit(rows: Iterable[Row], strict: bool = False) -> Exit:
    codes = {row.exit_code(strict) for row in rows}
    ranked = (Exit.PROBLEM, Exit.BAD_INPUT, Exit.UNDETERMINED)
    return next((code for code in ranked if code in codes), Exit.FINE)


def _in_file(path: str, place: Place) -> list[Launch]:
    data = standard_input().read(MAX_BYTES + 1) if path == "-" else read_bytes(Path(path))
    if len(data) > MAX_BYTES:
        raise BadInputError("it is over 16 MiB")
    return read_manifest(data, path, place)


def read_launches(paths: Sequence[str], env: Mapping[str, str]) -> list[Launch]:
    """`-` is the standard input."""
    found = []
    merged = {override_of(Path(path)) for path in paths}
    for path in (each for each in paths if Path(each) not in merged):
        name, place = ("stdin" if path == "-" else plain(path, 200)), Place(env, Path(path).parent)
        try:
            launches = _in_file(path, place) or [Launch((), place, problem=NoServerError())]
        except CommandError as error:
            launches = [Launch((), place, problem=error)]
        found += [each._replace(name=f"{name} {plain(each.name)}".strip()) for each in launches]
    if all(isinstance(each.problem, NoServerError) for each in found):
        raise BadInputError(f"found no `vllm serve` in {plain(', '.join(paths), 200)}")
    return found


def with_models(place: Place, paths: Mapping[str, str]) -> Place:
    """`paths` lead from a container to this machine, and outrank its own mounts."""
    own = {k: v for k, v in place.mounts.items() if not any(map(Path(k).is_relative_to, paths))}
    return replace(place, mounts={**own, **paths})


def _advised(error: CommandError, place: Place) -> CommandError:
    if isinstance(error, UnresolvedError):
        return UnresolvedError(f"{error}. {DRY_RUN}")
    if place.image is not None and "no such file or folder" in str(error):
        return BadInputError(f"{error}. --model-path IN_CONTAINER=HERE says where its config is")
    return error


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
        if problem := launch.problem:
            error = _advised(problem, place)
            yield Row(launch.name, Report(launch.name, unreadable=str(error)), error)
            continue
        own = [*map(_labelled, place.gpus)] or [UNNAMED_GPU if place.in_cluster else local_gpu()]
        for gpu, release in product(gpus or own, versions):
            try:
                yield Row(launch.name, judge(command_of(launch), gpu, release, count, load))
            except CommandError as cause:
                error = _advised(cause, place)
                yield Row(launch.name, Report(launch.name, unreadable=str(error)), error)
