"""A whole run of the matrix on one lane."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from moepad.matrix import cases, environment, runner
from moepad.matrix.lanes import Lane, find_lane
from moepad.matrix.process.host import Host
from moepad.matrix.results import CaseResult, LaneReport
from moepad.matrix.serving import server_case
from moepad.matrix.spec import Case
from moepad.shared.errors import BadInputError
from moepad.shared.settings import Settings


@dataclass(frozen=True)
class Plan:
    lane: Lane
    cases: list[Case]
    versions: dict[str, str | None]
    repeat: int | None = None
    deadline: float | None = None
    model: server_case.RealModel | None = None

    @classmethod
    def make(
        cls,
        names: Sequence[str] = (),
        lane: str | None = None,
        repeat: int | None = None,
        deadline: float | None = None,
        servers: bool = False,
        model: str | None = None,
        serve_args: tuple[str, ...] = (),
    ) -> "Plan":
        """Checks everything that can be checked before vLLM is loaded."""
        Settings.from_env()
        selected = cases.select(names, servers)
        if model and not any(case.server for case in selected):
            raise BadInputError("--model needs --serve")
        if serve_args and not model:
            raise BadInputError("--serve-args needs --model")
        found = find_lane(lane)
        if model and found.name not in ("b200", "mi355x"):
            raise BadInputError(f"--model needs the b200 or mi355x lane, not {found.name}")
        real_model = server_case.RealModel(model, serve_args) if model else None
        return cls(found, selected, environment.versions(), repeat, deadline, real_model)


def verify(
    plan: Plan, on_result: Callable[[int, CaseResult], None] = lambda *_: None
) -> LaneReport:
    results: list[CaseResult] = []
    with Host(plan.lane) as host:
        layers = [case for case in plan.cases if not case.server]
        servers = (
            server_case.run_case(host, case, plan.deadline, plan.model)
            for case in plan.cases
            if case.server
        )
        for result in chain(runner.run_cases(host, layers, plan.repeat, plan.deadline), servers):
            results.append(result)
            on_result(len(results), result)
    return LaneReport(plan.lane.name, plan.lane.device, plan.lane.gpus, plan.versions, results)
