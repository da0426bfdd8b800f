"""Takes the whole model through its steps, each in processes of its own."""

import re
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moepad.harness.engine import free_port
from moepad.harness.process.groups import Group, RankResult
from moepad.harness.process.host import STOCK, Host
from moepad.prove.results import UNKNOWN, Measurement
from moepad.prove.whole.differences import measurement
from moepad.prove.whole.headers import read_headers
from moepad.prove.whole.padding import PaddedParts
from moepad.prove.whole.rank import EngineJob
from moepad.prove.whole.request import WholeRequest
from moepad.shared.errors import UndeterminedError

_THE_MACHINES_FAULT = re.compile(
    r"out of memory|OutOfMemory|Killed|NCCL error|Dist\w+Error|busy or unavailable", re.IGNORECASE
)
"""Not every GPU lets several ranks share it."""
_HERE = __name__.rpartition(".")[0]


class _StepError(Exception):
    def __init__(self, result: RankResult) -> None:
        super().__init__(result.error.removeprefix(f"{UndeterminedError.__name__}: "))
        self.log = result.log[-6000:]


@dataclass
class WholeProof:
    host: Host
    request: WholeRequest
    deadline: float
    """For each step."""
    on_step: Callable[[str], None] = lambda _: None
    env: Mapping[str, str] = field(default_factory=dict)
    engine: str = f"{_HERE}.rank:run"

    def _run(
        self, function: str, *args: Any, ranks: int = 1, env: Mapping[str, str] | None = None
    ) -> list[Any]:
        variables = {**self.env, **(env or {})}
        results = self.host.run(Group(function, args, ranks, variables, self.deadline))
        if failed := next((each for each in results if each.error), None):
            raise _StepError(failed)
        return [each.value for each in results]

    def _build(self, on_trial: bool, env: Mapping[str, str] | None = None) -> PaddedParts:
        try:
            found: PaddedParts = self._run(
                f"{_HERE}.padding:find", self.request, on_trial, env=env
            )[0]
        except _StepError as error:
            return PaddedParts(error=str(error))
        return found

    def padding(self) -> PaddedParts:
        """A model goes on trial only if it cannot be built as it is."""
        if self.request.layout.tp == 1:
            return PaddedParts()
        self.on_step("finding what is padded")
        plain = self._build(on_trial=False)
        if not plain.error or plain.is_padded:
            return plain
        trial = self._build(on_trial=True)
        return trial if trial.is_padded or plain.is_refused else plain

    def on_stock(self) -> Measurement | None:
        """Stock vLLM's refusal of the model, if it refuses. It is not run."""
        began, error = time.monotonic(), self._build(False, STOCK).error
        seconds = round(time.monotonic() - began, 1)
        words = error.partition(" [type=")[0]  # the rest is pydantic's
        return Measurement("error", words, stage="build", seconds=seconds) if error else None

    def _compare(self, folder: Path, on_trial: bool) -> Measurement:
        request, ranks = self.request, self.request.layout.ranks
        failure = Measurement(UNKNOWN, "", stage="build")
        try:
            self.on_step("writing a small checkpoint")
            headers = [read_headers(each) for each in (request.model, request.draft) if each]
            [text] = self._run(f"{_HERE}.checkpoint:write", request, headers, folder)

            self.on_step("running it at TP1")
            failure.detail = "the small checkpoint does not run at TP1: "
            job = EngineJob(folder, text, request.settings, 1, free_port(), on_trial, True)
            self._run(self.engine, job)

            self.on_step(f"running it at {request.layout.name}")
            failure = Measurement("error", "", stage="run")
            settings = request.settings | request.parallel
            job = EngineJob(folder, text, settings, ranks, free_port(), on_trial, False)
            return measurement(self._run(self.engine, job, ranks=ranks))
        except (_StepError, UndeterminedError) as error:
            if isinstance(error, UndeterminedError) or _THE_MACHINES_FAULT.search(str(error)):
                failure.kind = UNKNOWN
            failure.detail, failure.log = failure.detail + str(error), getattr(error, "log", "")
            return failure

    def measure(self, on_trial: bool = False) -> Measurement:
        began = time.monotonic()
        with tempfile.TemporaryDirectory(dir=self.host.folder) as folder:
            found = self._compare(Path(folder), on_trial)
        found.seconds = round(time.monotonic() - began, 1)
        return found
