"""`moepad explain` as a function: the padding fault in a server's log."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from moepad.preflight import log_scan
from moepad.preflight.api import UNNAMED_GPU, USE_AITER, judge
from moepad.preflight.findings.assess import Verdict
from moepad.preflight.findings.finding import Finding
from moepad.preflight.findings.in_a_log import INSTALL, Known, known_faults, signs
from moepad.preflight.findings.model_faults import ROUTER_EXPERT_COUNT
from moepad.preflight.findings.report import SCHEMA, Report
from moepad.preflight.inputs.command import command_of
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.place import Launch, Place
from moepad.preflight.inputs.server_log import Start
from moepad.shared import plan
from moepad.shared.architectures import ANY_HIDDEN_SIZE, PADDED, UNTIL_PROVED
from moepad.shared.errors import CommandError, Exit
from moepad.shared.signs import REFUSAL

_BY_ARCHITECTURE = (plan.PAD_HEADS, plan.PAD_MAMBA_HEADS)


class Explained(NamedTuple):
    finding: Finding
    evidence: str | None
    """The log's line. None for what `check` found, which logs nothing."""
    cure: str
    layer: str | None = None
    """Where the log's error is."""
    pods: tuple[str, ...] = ()


class Checked(NamedTuple):
    """The latest start of a pod."""

    pod: str
    report: Report | None
    not_checked: str | None
    earlier: tuple[str, ...] = ()
    """The faults that only its earlier starts show."""

    def to_json(self) -> Json:
        check = self.report and self.report.to_json()
        return {"check": check, "not_checked": self.not_checked, "earlier": list(self.earlier)}


@dataclass(frozen=True)
class Explanation:
    found: tuple[Explained, ...]
    report: Report | None
    """Of the first pod with a fault, or else of the first."""
    not_checked: str | None
    starts: tuple[Checked, ...] = ()

    @property
    def exit_code(self) -> Exit:
        return Exit.PROBLEM if self.found else Exit.UNDETERMINED

    def to_json(self) -> Json:
        findings = [each.finding._asdict() | each._asdict() for each in self.found]
        return {
            "schema": SCHEMA,
            "findings": [{k: v for k, v in each.items() if k != "finding"} for each in findings],
            "check": self.report and self.report.to_json(),
            "not_checked": self.not_checked,
            "starts": [{"pod": each.pod, **each.to_json()} for each in self.starts],
        }


def _check(start: Start, gpu: str | None, vllm: str | None, model: str | None) -> Report:
    """Raises CommandError."""
    if start.words is None:
        raise CommandError("the log does not have vLLM's arguments (`non-default args:`)")
    if not (vllm or start.version):
        raise CommandError("the log does not have vLLM's version: pass --vllm")
    place = Place({USE_AITER: "1"} if start.on_aiter else {})
    command = command_of(Launch(tuple(start.words), place), model)
    return judge(command, gpu or start.likely_gpu or UNNAMED_GPU, vllm or start.version)


def _cure(report: Report, finding: Finding) -> str:
    flags = [f"use `{report.flags_for(other)}`" for other in report.alternatives[:1]]
    enough = finding.handled and report.verdict is not Verdict.BROKEN
    if finding.id == ROUTER_EXPERT_COUNT:  # No layout bears on it.
        return known_faults()[finding.id].way_round
    return (
        "; or ".join(([INSTALL] if enough else []) + flags)
        or "no layout of these GPUs is known to work"
    )


def _doubt(fault: Known, start: Start, report: Report | None) -> str:
    """Why the plugin's fix for this error may not apply to this model."""
    dense = report and not (report.result or report.unreadable)
    if fault.id in plan.WHOLE_MODEL and dense and start.architecture not in PADDED:
        return "the plugin does not mend it: it pads only some dense architectures"
    untried = start.architecture and start.architecture not in ANY_HIDDEN_SIZE
    if fault.id in (plan.PAD_DENSE, plan.PAD_VOCAB) and untried:
        return (
            f"for {start.architecture}, {fault.id} mends it only if TP divides the hidden size and "
            "the heads; --model with its config tells"
        )
    if fault.id not in _BY_ARCHITECTURE or start.architecture in PADDED:
        return ""
    if start.architecture:
        heads = f"the heads of {start.architecture}"
        return f"the plugin does not mend it: it does not pad {heads}{UNTIL_PROVED}"
    return f"{fault.id} mends it only in some architectures, and the log does not name this one"


def _from_the_log(
    fault: Known, seen: log_scan.Seen, start: Start, report: Report | None
) -> Explained:
    layer = (seen.layer or fault.layer).value
    finding, cure = fault.finding(layer), fault.cure
    checked = {each.id: each for each in report.findings} if report else {}
    if REFUSAL in seen.line:  # Its own message says what works.
        finding = finding._replace(handled=False, plugin="the plugin refused this layout")
        cure = seen.line.partition(REFUSAL)[2]
    elif report and fault.id in checked:
        finding, cure = checked[fault.id], _cure(report, checked[fault.id])
    elif doubt := _doubt(fault, start, report):
        finding, cure = finding._replace(handled=False, plugin=doubt), fault.way_round
    return Explained(finding, seen.line[:600], cure, layer)


def _faults(pod: log_scan.Pod, report: Report | None) -> Iterator[Explained]:
    for name, seen in pod.seen.items():
        yield _from_the_log(known_faults()[name], seen, pod.start, report)
    if report is None:
        return
    for finding in report.findings:
        risky = finding.severity == "error" or finding.id == "aiter-intermediate-pad"
        by = plan.ALIGN_SHARDS if plan.ALIGN_SHARDS in finding.plugin else finding.id
        mended = finding.handled and by in pod.start.took_effect
        if risky and not mended and finding.id not in pod.seen:
            yield Explained(finding, None, _cure(report, finding))


def explain(
    log: BinaryIO, *, gpu: str | None = None, vllm: str | None = None, model: str | None = None
) -> Explanation:
    """`gpu`, `vllm` and `model` stand in for what the log lacks, or outrank it."""
    found: dict[Finding, Explained] = {}
    checks: dict[str, tuple[Report | None, str | None]] = {}  # replicas share one
    starts, faulty = [], []
    for name, pod in (log_scan.scan(log, signs()) or {"": log_scan.Pod()}).items():
        start = pod.start
        key = repr((start.words, start.version, start.likely_gpu, start.on_aiter))
        try:
            checks[key] = checks.get(key) or (_check(start, gpu, vllm, model), None)
        except CommandError as error:
            checks[key] = (None, str(error))
        earlier = tuple(each for each in pod.earlier if each not in pod.seen)
        starts.append(Checked(name, *checks[key], earlier))
        for each in _faults(pod, starts[-1].report):
            first = found.get(each.finding, each)
            found[each.finding] = first._replace(pods=(*first.pods, *filter(None, [name])))
            faulty.append(starts[-1])
    main = (faulty or starts)[0]
    return Explanation(tuple(found.values()), main.report, main.not_checked, tuple(starts))
