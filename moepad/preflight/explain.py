"""`moepad explain` as a function: the padding fault in a server's log."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from moepad.preflight import log_scan
from moepad.preflight.api import UNNAMED_GPU, USE_AITER, judge
from moepad.preflight.findings import hazards
from moepad.preflight.findings.aligned import ABOUT_THE_SIZE
from moepad.preflight.findings.finding import NO_FIX, Finding
from moepad.preflight.findings.limits import LIMITS, VLLM
from moepad.preflight.findings.report import SCHEMA, Report
from moepad.preflight.inputs.command import command_of
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.place import Launch, Place
from moepad.preflight.inputs.server_log import MARKS, Start
from moepad.shared.errors import CommandError, Exit
from moepad.shared.plan import ALIGN_SHARDS
from moepad.shared.registry import FIX_IDS, load_fix
from moepad.shared.signs import Sign

_INSTALL = "install vllm-moepad beside vLLM, and check with `moepad status` that the fix is on"
_AT_THE_START = (b"  version ", b"server version ", b"device_name=", b"gfx9")


class Explained(NamedTuple):
    finding: Finding
    evidence: str | None
    """The log's line. None for what `check` found, which logs nothing."""
    cure: str


@dataclass(frozen=True)
class Explanation:
    found: tuple[Explained, ...]
    report: Report | None
    not_checked: str | None

    @property
    def exit_code(self) -> Exit:
        return Exit.PROBLEM if self.found else Exit.UNDETERMINED

    def to_json(self) -> Json:
        findings = [
            {**each.finding._asdict(), "evidence": each.evidence, "cure": each.cure}
            for each in self.found
        ]
        check = self.report and self.report.to_json()
        return {
            "schema": SCHEMA,
            "findings": findings,
            "check": check,
            "not_checked": self.not_checked,
        }


def _records() -> Iterator[tuple[Sign, Explained]]:
    """Each sign, with what can be said of it without knowing the deployment."""

    def record(finding_id: str, symptom: str, upstream: str, cure: str = "") -> Explained:
        by_size = finding_id in (*ABOUT_THE_SIZE, "shared-expert-split")
        fix_id = finding_id if finding_id in FIX_IDS else ALIGN_SHARDS if by_size else ""
        handled = fix_id in FIX_IDS
        plugin = f"the plugin mends it with {fix_id}" if handled else NO_FIX
        other = cure or ("add --enable-expert-parallel" if by_size else "")
        cures = "; or ".join(filter(None, (_INSTALL * handled, other)))
        detail = "the log has its error"
        return Explained(
            Finding(finding_id, "error", detail, symptom, upstream, handled, plugin), None, cures
        )

    for fix in map(load_fix, FIX_IDS):
        yield from ((sign, record(fix.id, fix.symptom, fix.upstream)) for sign in fix.signs)
    for limit in LIMITS:
        yield from ((sign, record(limit.id, limit.symptom, limit.upstream)) for sign in limit.signs)
    for name, (cure, signs) in hazards.SIGNS.items():
        found = record(name, "vLLM stops while it starts", f"{VLLM}/issues", cure)
        yield from ((sign, found) for sign in signs)


def _read(log: BinaryIO) -> tuple[dict[str, Explained], Start]:
    found: dict[str, Explained] = {}
    waiting, start, since_start = dict(_records()), Start(), 0
    for data, fresh in log_scan.windows(log):
        for sign, line in log_scan.matches(data, fresh, list(waiting)):
            record = waiting.pop(sign)._replace(evidence=line[:600])
            if "RefusedError: moepad: " in line:  # Its own message says what works.
                refused = record.finding._replace(
                    handled=False, plugin="the plugin refused this layout"
                )
                record = record._replace(finding=refused, cure=line.rpartition("moepad: ")[2][:900])
            found.setdefault(record.finding.id, record)
        # A start's lines lie together, so only the windows around one are searched for them.
        since_start = 0 if data.find(MARKS[0], fresh) >= 0 else since_start + 1
        marks = (*MARKS, *_AT_THE_START) if since_start <= 1 else ()
        spans = {span for mark in marks for span in log_scan.lines_with(data, fresh, mark)}
        for first, last in sorted(spans):
            start.read(log_scan.text(data[first:last]))
    return found, start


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
    return (
        "; or ".join([_INSTALL] * finding.handled + flags)
        or "no layout of these GPUs is known to work"
    )


def explain(
    log: BinaryIO, *, gpu: str | None = None, vllm: str | None = None, model: str | None = None
) -> Explanation:
    """`gpu`, `vllm` and `model` stand in for what the log lacks, or outrank it."""
    found, start = _read(log)
    try:
        report = _check(start, gpu, vllm, model)
    except CommandError as error:
        return Explanation(tuple(found.values()), None, str(error))
    for finding in report.findings:
        seen = found.get(finding.id)
        risky = finding.severity == "error" or finding.id == "aiter-intermediate-pad"
        by = ALIGN_SHARDS if ALIGN_SHARDS in finding.plugin else finding.id
        mended = finding.handled and by in start.took_effect
        if seen and seen.finding.plugin != "the plugin refused this layout":
            found[finding.id] = Explained(finding, seen.evidence, _cure(report, finding))
        elif risky and not mended and not seen:
            found[finding.id] = Explained(finding, None, _cure(report, finding))
    return Explanation(tuple(found.values()), report, None)
