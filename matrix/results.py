"""What a run of the matrix found. These records are its JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any

from moepad.shared.errors import Exit

SCHEMA = 1
FAILED = "FAILED"
SKIPPED = ("not applicable", "not run")


@dataclass
class Outcome:
    """One side of a case: stock or fixed."""

    kind: str
    """ok, error, nan or wrong."""
    detail: str
    max_error: float | None = None
    stage: str = "done"
    kernel: str = ""
    pads: list[tuple[int, int]] = field(default_factory=list)
    effects: dict[str, list[str]] = field(default_factory=dict)
    hooks: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    digest: str = ""
    """Of the outputs' bytes, to compare releases on one machine."""
    log: str = ""
    """The end of the failing rank's log."""


@dataclass
class CaseResult:
    id: str
    fix: str
    verdict: str
    """mended, fixed upstream, not reproduced, unchanged, FAILED, not applicable or not run."""
    reason: str = ""
    stock: Outcome | None = None
    fixed: Outcome | None = None
    modes: list[str] = field(default_factory=list)
    stand_ins: list[str] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def ran(self) -> bool:
        return self.verdict not in SKIPPED


@dataclass
class Report:
    lane: str
    device: str
    gpus: int
    versions: dict[str, str | None]
    cases: list[CaseResult]

    @property
    def stand_ins(self) -> list[str]:
        return sorted({name for case in self.cases for name in case.stand_ins})

    @property
    def exit_code(self) -> Exit:
        if any(case.verdict == FAILED for case in self.cases):
            return Exit.PROBLEM
        return Exit.FINE if any(case.ran for case in self.cases) else Exit.UNDETERMINED

    def as_json(self) -> dict[str, Any]:
        summary = {"ok": self.exit_code == Exit.FINE, "stand_ins": self.stand_ins}
        return {"schema": SCHEMA, **summary, **asdict(self)}
