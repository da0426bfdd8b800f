"""What a run of the matrix found. These records are its JSON."""

from dataclasses import MISSING, asdict, dataclass, field, fields
from typing import Any, get_origin

from moepad.shared.errors import Exit

SCHEMA = 1
FAILED = "FAILED"
SKIPPED = ("not applicable", "not run")
UNKNOWN_VLLM = "this vllm-moepad does not know this vLLM"
"""How the reason begins for a case that was not run for want of a stand-in."""
VERDICTS = ("mended", "fixed upstream", "not reproduced", "unchanged", FAILED, *SKIPPED)


@dataclass
class Outcome:
    """One side of a case: stock or fixed."""

    kind: str
    """ok, error, nan or wrong."""
    detail: str
    max_error: float | None = None
    runs: int = 0
    nan_runs: int = 0
    stage: str = "done"
    kernel: str = ""
    pads: list[tuple[int, int]] = field(default_factory=list)
    """Each (hidden_pad, intermediate_pad) that reached AITER's op."""
    hidden_rows: int = 0
    effects: dict[str, list[str]] = field(default_factory=dict)
    hooks: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    digest: str = ""
    """Of the outputs' bytes, to compare releases on one machine."""
    weights_digest: str = ""
    """Likewise, of the converted weights, in the cases that read them back."""
    log: str = ""
    """The end of the failing rank's log."""
    answer: str = ""
    """What a trained model wrote, and how close to Transformers it was."""
    nan_tokens: list[int] = field(default_factory=list)
    """The batch sizes that gave NaN."""
    aiter_kernels: dict[str, list[int]] = field(default_factory=dict)
    """Each kernel that AITER launched, and at which batch sizes."""
    guard_findings: list[str] = field(default_factory=list)
    """The ids of the faults that the guard finds in the built layer, and that nothing mends."""

    def add_status(self, status: dict[str, Any]) -> None:
        """Take in what the fixes did on one rank."""
        for fix in status["fixes"]:
            self.hooks[fix["id"]] = fix["hook"]
            if fix["problem"]:
                self.problems[fix["id"]] = fix["problem"]
            if fix["layers"]:
                lines = (*self.effects.get(fix["id"], ()), *fix["effects"])
                self.effects[fix["id"]] = list(dict.fromkeys(lines))


@dataclass
class CaseResult:
    id: str
    fix: str
    verdict: str
    reason: str = ""
    stock: Outcome | None = None
    fixed: Outcome | None = None
    modes: list[str] = field(default_factory=list)
    stand_ins: list[str] = field(default_factory=list)
    seconds: float = 0.0
    evidence: str = ""
    """Whether the kernel was real, stood in or modelled. Empty if the case did not run."""
    assumes: str = ""
    """The kernel that a model follows."""
    in_turn: bool = False
    """The ranks ran one after the other on one GPU, and their outputs were summed."""

    @property
    def ran(self) -> bool:
        return self.verdict not in SKIPPED

    @property
    def lacks_a_stand_in(self) -> bool:
        return self.reason.startswith(UNKNOWN_VLLM)

    @property
    def log(self) -> str:
        return next((side.log for side in (self.fixed, self.stock) if side and side.log), "")


@dataclass
class LaneReport:
    lane: str
    device: str
    gpus: int
    versions: dict[str, str | None]
    cases: list[CaseResult]
    complete: bool = True
    """False until the last case has finished. The others are then there as "not run"."""

    @property
    def stand_ins(self) -> list[str]:
        return sorted({name for case in self.cases for name in case.stand_ins})

    @property
    def exit_code(self) -> Exit:
        if any(case.verdict == FAILED for case in self.cases):
            return Exit.PROBLEM
        whole = self.complete and not any(case.lacks_a_stand_in for case in self.cases)
        return Exit.FINE if whole and any(case.ran for case in self.cases) else Exit.UNDETERMINED

    def as_json(self) -> dict[str, Any]:
        summary = {"ok": self.exit_code == Exit.FINE, "stand_ins": self.stand_ins}
        return {"schema": SCHEMA, **summary, **asdict(self)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "LaneReport":
        """Raises KeyError or TypeError on anything but a report."""
        cases = [
            _record(CaseResult, {**case, **{s: _side(case.get(s)) for s in ("stock", "fixed")}})
            for case in data["cases"]
        ]
        report: LaneReport = _record(cls, {**data, "cases": cases})
        return report


def _side(data: dict[str, Any] | None) -> Any:
    return data and _record(Outcome, data)


def _record(cls: type, data: dict[str, Any]) -> Any:
    """Ignores the fields that a later moepad has added."""
    values = {}
    for member in fields(cls):
        if member.name in data or (member.default is member.default_factory is MISSING):
            values[member.name] = value = data[member.name]
            plain = get_origin(member.type) or member.type
            if plain in (str, int, bool, list, dict) and not isinstance(value, plain):
                raise TypeError(f"its {member.name} is a {type(value).__name__}")
    return cls(**values)
