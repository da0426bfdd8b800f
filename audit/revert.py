"""The revert checklist, executed."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from moepad.audit import aiter_pin, aiter_probe, aiter_revert
from moepad.audit.aiter_probe import Probe
from moepad.audit.checklist import Checklist, Item, Question
from moepad.audit.status import LENIENT, PROBES, FixStatus, fix_status
from moepad.matrix import environment, runner, verdict
from moepad.matrix.cases import BY_ID, CASES
from moepad.matrix.host import Host
from moepad.matrix.lanes import CPU, Lane, find_lane
from moepad.matrix.results import SCHEMA, CaseResult
from moepad.shared.errors import BadInputError, Exit, UndeterminedError, worst
from moepad.shared.registry import FIX_IDS, FIX_MODULES, load_fix
from moepad.shared.settings import AITER_SCOPE, DISABLE, Settings


@dataclass(frozen=True)
class RevertCheck:
    checklists: list[Checklist]
    steps: list[str]
    versions: dict[str, str | None]
    probe: Probe | None

    @property
    def exit_code(self) -> Exit:
        return worst(checklist.exit_code for checklist in self.checklists)

    def as_json(self) -> dict[str, Any]:
        fixes = [
            {
                "id": checklist.fix,
                "verdict": checklist.verdict,
                "retirement": load_fix(checklist.fix).retirement,
                "questions": [{**asdict(q), "result": q.result} for q in checklist.questions],
            }
            for checklist in self.checklists
        ]
        return {
            "schema": SCHEMA,
            "versions": self.versions,
            "fixes": fixes,
            "steps": self.steps,
            "probe": self.probe and asdict(self.probe),
        }


def _stock_passes(result: CaseResult) -> Item:
    text = f"Stock vLLM passes {result.id}"
    if result.stock and result.stock.kind == "ok":
        return Item(result.id, text, "pass", result.stock.detail)
    if result.stock and verdict.shows_fault(BY_ID[result.id], result.stock):
        return Item(result.id, text, "fail", result.stock.detail)
    return Item(result.id, text, "unknown", result.reason)


def _redundancy(fix_id: str, results: Sequence[CaseResult]) -> Checklist:
    """For faults that lie in vLLM's Python code, which the cpu lane runs in full."""
    items = [_stock_passes(r) for r in results if r.fix == fix_id and r.ran]
    return Checklist(fix_id, [Question("redundant", "Is the fix redundant?", items)])


def steps(checklists: Sequence[Checklist], statuses: Sequence[FixStatus]) -> list[str]:
    going = [checklist.fix for checklist in checklists if checklist.exit_code == Exit.FINE]
    asked = {checklist.fix for checklist in checklists}
    staying = [
        status.id
        for status in statuses
        if status.id not in going and (status.needed is not False or status.id in asked)
    ]
    keep = [f"Keep the wheel: {', '.join(staying)} must stay on."] if staying else []
    if not going:
        return ["Change nothing.", *keep]
    todo = [f"Add {','.join(going)} to {DISABLE} in the server's environment.", *keep]
    if not staying:
        todo = [
            "Run `pip uninstall vllm-moepad`, and delete its line from the Dockerfile.",
            "Unset every VLLM_MOEPAD_* variable, and take moepad_* out of VLLM_PLUGINS.",
        ]
    elif aiter_revert.FIX_ID in going:
        todo.insert(1, f"Unset {AITER_SCOPE}.")
    files = (FIX_MODULES[fix_id].removeprefix("moepad.").replace(".", "/") for fix_id in going)
    return [
        *todo,
        "Restart every server: a running worker keeps its fixes. The first start recompiles.",
        f"To drop the code once no supported vLLM needs it: delete {'.py, '.join(files)}.py and "
        "the cases in matrix/cases.py, and move the id to RETIRED_IDS in shared/registry.py.",
    ]


def _probe_lane() -> Lane:
    try:
        return find_lane("mi355x")
    except UndeterminedError:
        return CPU


def revert_check(
    fix_id: str | None = None,
    dockerfile: Path | None = None,
    baseline: Path | None = None,
    repeat: int | None = None,
) -> RevertCheck:
    if fix_id is not None and fix_id not in FIX_IDS:
        raise BadInputError(f"there is no fix {fix_id!r}; valid: {', '.join(FIX_IDS)}")
    asked = [fix_id] if fix_id else list(FIX_IDS)
    aiter = aiter_revert.FIX_ID in asked
    if (dockerfile or baseline or repeat) and not aiter:
        raise BadInputError(f"--dockerfile, --baseline and --repeat are for {aiter_revert.FIX_ID}")
    Settings.from_env()
    pin = aiter_pin.read_pin(dockerfile) if dockerfile else None
    known_bad = aiter_probe.read_baseline(baseline) if baseline else None
    environment.require_vllm()
    others = set(asked) - {aiter_revert.FIX_ID}
    cases = [
        case
        for case in CASES
        if case in PROBES
        or (aiter and case.id in aiter_revert.CASE_IDS)
        or (case.fix in others and case.faults and not case.server)
    ]
    probe, lane = None, _probe_lane() if aiter else CPU
    with Host(CPU, LENIENT) as host:
        results = list(runner.run_cases(host, cases))
        if aiter and not lane.real:
            probe = aiter_probe.run_probe(host, repeat or 2)
    if lane.real:
        enough = aiter_probe.runs_needed(aiter_probe.failure_rate(known_bad))
        with Host(lane) as host:
            probe = aiter_probe.run_probe(host, repeat or max(enough, 30))
    checklists = [
        aiter_revert.checklist({r.id: r for r in results}, probe, known_bad, pin)
        if probe and name == aiter_revert.FIX_ID
        else _redundancy(name, results)
        for name in asked
    ]
    statuses = [fix_status(name, results) for name in FIX_IDS]
    return RevertCheck(checklists, steps(checklists, statuses), environment.versions(), probe)
