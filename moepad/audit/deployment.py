"""Does one deployment still need a fix? `moepad check`'s rules answer, with the fix on and off."""

from functools import cache

from moepad.audit.checklist import Checklist, Item, Question
from moepad.audit.revert import RevertCheck, fixes_asked
from moepad.preflight.api import judge
from moepad.preflight.findings.finding import Finding
from moepad.preflight.findings.report import Report
from moepad.preflight.inputs.command import Command
from moepad.preflight.inputs.source import load_config
from moepad.preflight.releases import KNOWN
from moepad.shared.errors import Exit
from moepad.shared.registry import FIX_IDS
from moepad.shared.settings import DISABLE

_TEXT = "It runs right without the fix"


def _with_only_off(command: Command, fix_ids: list[str]) -> Command:
    """Whatever the operator has turned off already."""
    env = {name: value for name, value in command.serve.env.items() if name != "VLLM_PLUGINS"}
    return command._replace(serve=command.serve._replace(env=env | {DISABLE: ",".join(fix_ids)}))


def _mended_by(fix_id: str, on: Report, off: Report) -> Finding | None:
    still_mended = {finding.id for finding in off.findings if finding.handled}
    own = (f for f in on.findings if f.handled and (f.id == fix_id or f.id not in still_mended))
    new = (f for f in off.findings if f.is_fatal and f.id not in {x.id for x in on.findings})
    return next(own, None) or next(new, None)


def _item(fix_id: str, on: Report, off: Report) -> Item:
    if finding := _mended_by(fix_id, on, off):
        return Item(finding.id, _TEXT, "fail", finding.detail)
    if on.exit_code != Exit.FINE:  # A fault that is left, or a gap in the rules, may hide others.
        return Item("check", _TEXT, "unknown", on.summary)
    return Item("check", _TEXT, "pass", "by the rules of `moepad check`, the fix does not act")


def _steps(checklists: list[Checklist]) -> list[str]:
    going = [checklist.fix for checklist in checklists if checklist.exit_code == Exit.FINE]
    if not going:
        return ["Change nothing."]
    if len(going) == len(FIX_IDS):
        todo = "This deployment can do without the wheel. Others in the same image may need it."
    elif len(checklists) == 1:
        todo = f"You may add {going[0]} to {DISABLE} for this deployment."
    else:
        todo = "Keep the wheel. The fixes that it does not need do not act, and may stay on."
    return [todo, "Ask again whenever the model, its flags, the GPU or vLLM changes."]


def deployment_check(
    fix_id: str | None, command: Command, gpu: str | None, vllm: str | None
) -> RevertCheck:
    load = cache(load_config)

    def without(*fix_ids: str) -> Report:
        return judge(_with_only_off(command, list(fix_ids)), gpu, vllm, load=load)

    asked, on = fixes_asked(fix_id), without()
    question = f"Can {on.source} do without it?"
    checklists = [
        Checklist(name, [Question("not-needed", question, [_item(name, on, without(name))])])
        for name in asked
    ]
    versions: dict[str, str | None] = {"vllm": KNOWN[on.result.d.release]} if on.result else {}
    return RevertCheck(checklists, _steps(checklists), versions, None)
