"""The revert checklist, executed."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from moepad.audit.checklist import Checklist, Item, Question
from moepad.audit.status import FixStatus, Progress, fix_status, run_probes
from moepad.harness import environment
from moepad.harness.lanes import CPU
from moepad.harness.process.host import Host
from moepad.harness.results import SCHEMA, CaseResult
from moepad.matrix import verdict
from moepad.matrix.cases import BY_ID, select
from moepad.shared.errors import BadInputError, Exit, worst
from moepad.shared.registry import FIX_IDS, RETIRED_IDS, file_stem, load_fix
from moepad.shared.settings import AITER_SCOPE, DISABLE, Settings

_AITER = "aiter-intermediate-pad"


@dataclass(frozen=True)
class RevertCheck:
    checklists: list[Checklist]
    steps: list[str]
    versions: dict[str, str | None]
    probe: dict[str, Any] | None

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
            "probe": self.probe,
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
    items = [_stock_passes(r) for r in results if r.fix == fix_id and (r.ran or r.lacks_a_stand_in)]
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
    elif _AITER in going:
        todo.insert(1, f"Unset {AITER_SCOPE}.")
    files = " ".join(f"'*{file_stem(fix_id)}*'" for fix_id in going)
    return [
        *todo,
        "Restart every server: a running worker keeps its fixes. The first start recompiles.",
        f"To drop the code once no supported vLLM needs it: run `git rm {files}`, move the id "
        "to RETIRED_IDS in shared/registry.py, and run `make docs`.",
    ]


def fixes_asked(fix_id: str | None) -> list[str]:
    if fix_id in RETIRED_IDS:
        raise BadInputError(f"{fix_id} is already gone: this version has retired it")
    if fix_id is not None and fix_id not in FIX_IDS:
        raise BadInputError(f"there is no fix {fix_id!r}; valid: {', '.join(FIX_IDS)}")
    return [fix_id] if fix_id else list(FIX_IDS)


def revert_check(
    fix_id: str | None = None,
    dockerfile: Path | None = None,
    baseline: Path | None = None,
    repeat: int | None = None,
    progress: Progress = lambda *_: None,
) -> RevertCheck:
    asked = fixes_asked(fix_id)
    Settings.from_env()
    aiter = None
    if _AITER in asked:  # imported only now, since it is deleted with its fix
        evidence = import_module("moepad.audit.aiter_intermediate_pad.evidence")
        aiter = evidence.AiterEvidence(dockerfile, baseline, repeat)
    elif dockerfile or baseline or repeat:
        raise BadInputError(f"--dockerfile, --baseline and --repeat are for {_AITER}")
    environment.require_vllm()
    others = [name for name in asked if name != _AITER]
    cases = [
        case
        for case in select()
        if case.probe
        or (aiter and case.id in aiter.case_ids)
        or (case.fix in others and case.faults)
    ]
    probe = None
    progress(0, len(cases), "")
    with Host(CPU) as host:
        versions = host.versions()
        results = run_probes(host, cases, progress)
        by_fix = {name: _redundancy(name, results) for name in others}
        if aiter:
            by_fix[_AITER], probe = aiter.weigh(host, {result.id: result for result in results})
    checklists = [by_fix[name] for name in asked]
    statuses = [fix_status(name, results) for name in FIX_IDS]
    return RevertCheck(checklists, steps(checklists, statuses), versions, probe)
