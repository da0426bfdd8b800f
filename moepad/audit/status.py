"""Is this install protected? Runs each fix's smallest cases, stock and with the plugin."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from moepad.harness import environment
from moepad.harness.container import ContainerError
from moepad.harness.lanes import CPU
from moepad.harness.process.host import Host
from moepad.harness.results import FAILED, SCHEMA, CaseResult
from moepad.harness.spec import Case
from moepad.matrix import runner, verdict
from moepad.matrix.cases import BY_ID, select
from moepad.shared.aiter_pad import Scope
from moepad.shared.errors import Exit, UndeterminedError, worst
from moepad.shared.registry import FIX_IDS, plugin_name
from moepad.shared.settings import AITER_SCOPE, DISABLE, Settings

PROBES = [case for case in select() if case.probe]
Progress = Callable[[int, int, str], None]
"""Gets how many cases have finished, how many there are, and the id of the latest."""


@dataclass(frozen=True)
class FixStatus:
    id: str
    state: str
    """active, fixed-upstream, disabled, not-loaded or unrecognised."""
    needed: bool | None
    """Whether stock vLLM showed the fault. None: the probes could not tell."""
    detail: str
    cure: str = ""
    evidence: str = ""
    """Whether the probes' kernels were stood in or modelled. Never real: they use no GPU."""

    @property
    def exit_code(self) -> Exit:
        if self.state == "active" or self.needed is False:
            return Exit.FINE
        return Exit.PROBLEM if self.needed else Exit.UNDETERMINED


@dataclass(frozen=True)
class Status:
    fixes: list[FixStatus]
    versions: dict[str, str | None]
    settings: Settings

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.settings.aiter_scope is not Scope.ALL:
            notes.append(
                f"{AITER_SCOPE}={self.settings.aiter_scope.value}: W4A4 layers and layers with "
                "bias still declare a pad to AITER."
            )
        return notes

    @property
    def exit_code(self) -> Exit:
        return worst(fix.exit_code for fix in self.fixes)

    def as_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "protected": self.exit_code == Exit.FINE,
            "versions": self.versions,
            "fixes": [asdict(fix) for fix in self.fixes],
            "notes": self.notes,
        }


def _not_loaded(fix_id: str) -> tuple[str, str]:
    name, allowed = plugin_name(fix_id), os.environ.get("VLLM_PLUGINS")
    if allowed is None or name in allowed.split(","):
        return f"vLLM did not load the plugin {name}", "Install this wheel again, beside vLLM."
    ours = dict.fromkeys([*filter(None, allowed.split(",")), *map(plugin_name, FIX_IDS)])
    return f"VLLM_PLUGINS omits {name}", f"Unset it, or set VLLM_PLUGINS={','.join(ours)}"


def fix_status(fix_id: str, results: Sequence[CaseResult]) -> FixStatus:
    ran = [result for result in results if result.fix == fix_id and result.ran]
    evidence = min((result.evidence for result in ran if result.evidence), default="")
    found = replace(_state(fix_id, ran), evidence=evidence)
    lacking = next((r for r in results if r.fix == fix_id and r.lacks_a_stand_in), None)
    if lacking and not found.needed:  # that probe may be the one which stock vLLM fails
        detail = f"{lacking.id}: {lacking.reason}"
        return FixStatus(fix_id, "unrecognised", None, detail, "Look for a newer vllm-moepad.")
    return found


def _state(fix_id: str, ran: Sequence[CaseResult]) -> FixStatus:
    sides = [(r, r.stock, r.fixed) for r in ran if r.stock and r.fixed]
    faulty = [r.id for r, stock, _ in sides if verdict.shows_fault(BY_ID[r.id], stock)]
    all_right = bool(sides) and len(sides) == len(ran) and all(s.kind == "ok" for _, s, _ in sides)
    # With a pad declared, one tuned table's right answer says nothing of the next table's.
    padded = [r.id for r, stock, _ in sides if any(pad for _, pad in stock.pads)]
    needed = True if faulty else False if all_right and not padded else None
    hooks = {fixed.hooks.get(fix_id) for _, _, fixed in sides}
    failure = next((f"{r.id}: {r.reason}" for r in ran if r.verdict == FAILED), "")
    report_it = "Run `moepad verify` for the logs, and look for a newer vllm-moepad."
    if "unrecognised" in hooks:
        problem = next(f.problems[fix_id] for _, _, f in sides if fix_id in f.problems)
        return FixStatus(fix_id, "unrecognised", needed, problem, report_it)
    if needed is False:
        return FixStatus(fix_id, "fixed-upstream", needed, "stock vLLM passes its probes")
    if "disabled" in hooks:
        return FixStatus(fix_id, "disabled", needed, f"{DISABLE} names it", f"Unset {DISABLE}.")
    if hooks == {"not-loaded"} and (needed or padded):
        return FixStatus(fix_id, "not-loaded", needed, *_not_loaded(fix_id))
    if all_right and padded and not failure:
        detail = f"stock passes its probes, but still declares a pad in {', '.join(padded)}"
        return FixStatus(fix_id, "active", needed, detail)
    if failure or not needed:
        return FixStatus(fix_id, "unrecognised", needed, failure or "no probe ran", report_it)
    return FixStatus(fix_id, "active", needed, f"stock fails {', '.join(faulty)}; fixed passes")


def run_probes(host: Host, cases: Sequence[Case], progress: Progress) -> list[CaseResult]:
    results = []
    for result in runner.run_cases(host, cases):
        results.append(result)
        progress(len(results), len(cases), result.id)
    return results


def status(progress: Progress = lambda *_: None) -> Status:
    """Needs no GPU, and leaves this process's imports alone."""
    settings = Settings.from_env()
    environment.require_vllm()
    versions = environment.versions()  # stands only if no probe could run
    progress(0, len(PROBES), "")
    try:
        with Host(CPU) as host:
            versions = host.versions()
            results = run_probes(host, PROBES, progress)
        fixes = [fix_status(fix_id, results) for fix_id in FIX_IDS]
    except ContainerError:
        raise
    except UndeterminedError as error:
        fixes = [FixStatus(fix_id, "unrecognised", None, str(error)) for fix_id in FIX_IDS]
    return Status(fixes, versions, settings)
