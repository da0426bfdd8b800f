"""A whole run of the matrix on one lane."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from moepad.harness import environment
from moepad.harness.lanes import Lane, find_lane
from moepad.harness.process.host import Host
from moepad.harness.results import CaseResult, LaneReport
from moepad.harness.spec import Case
from moepad.matrix import cases, runner
from moepad.matrix.serving import server_case
from moepad.shared.errors import BadInputError
from moepad.shared.settings import Settings


def _for_a_real_model(selected: list[Case]) -> list[Case]:
    """AITER's server cases become one, which expects the reported NaN and not gpt-oss's faults."""
    on_aiter = [case for case in selected if case.server and case.backend == "aiter"]
    return [
        replace(case, faults=("nan", "wrong"), harmless_pad=False) if case in on_aiter else case
        for case in selected
        if case not in on_aiter[1:]
    ]


@dataclass(frozen=True)
class LaneRun:
    lane: Lane
    cases: list[Case]
    versions: dict[str, str | None]
    """As this process finds them. A report takes the ranks' own."""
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
    ) -> "LaneRun":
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
        if model:
            selected = _for_a_real_model(selected)
        return cls(found, selected, environment.versions(), repeat, deadline, real_model)


def report_so_far(
    plan: LaneRun,
    versions: dict[str, str | None],
    results: Sequence[CaseResult],
    why: str = "the run had not got to it",
) -> LaneReport:
    """The report of the cases that have finished, in the order in which they were listed."""
    by_id = {result.id: result for result in results}
    ordered = [by_id.pop(case.id, None) for case in plan.cases]
    renamed = iter(by_id.values())  # with --model, the server cases take other ids, in order
    found = [
        each or (next(renamed, None) if case.server else None)
        for case, each in zip(plan.cases, ordered, strict=True)
    ]
    cases = [
        each or CaseResult(case.id, case.fix, "not run", why)
        for case, each in zip(plan.cases, found, strict=True)
    ]
    lane, complete = plan.lane, len(results) == len(plan.cases)
    return LaneReport(lane.name, lane.device, lane.gpus, versions, cases, complete)


def verify(
    plan: LaneRun,
    on_result: Callable[[int, CaseResult], None] = lambda *_: None,
    on_start: Callable[[dict[str, str | None]], None] = lambda _: None,
) -> LaneReport:
    """`on_start` gets the versions that the ranks run, and `on_result` each case as it finishes."""
    results: list[CaseResult] = []
    with Host(plan.lane) as host:
        on_start(versions := host.versions())
        layers = [case for case in plan.cases if not case.server]
        servers = (
            server_case.run_case(host, case, plan.deadline, plan.model)
            for case in plan.cases
            if case.server
        )
        finished = runner.as_they_finish(host, layers, plan.repeat, plan.deadline)
        for result in chain(finished, servers):
            results.append(result)
            on_result(len(results), result)
    return report_so_far(plan, versions, results)
