"""The parts of a revert checklist, and how they add up."""

from dataclasses import dataclass
from typing import Literal

from moepad.shared.errors import Exit

Result = Literal["pass", "fail", "unknown"]


@dataclass(frozen=True)
class Item:
    id: str
    text: str
    result: Result
    evidence: str


@dataclass(frozen=True)
class Question:
    """Yes, which takes a pass on every item, lets the fix go."""

    id: Literal["redundant", "safe-to-revert", "not-needed"]
    text: str
    items: list[Item]

    @property
    def result(self) -> Result:
        results = {item.result for item in self.items}
        if "fail" in results:
            return "fail"
        return "pass" if results == {"pass"} else "unknown"


@dataclass(frozen=True)
class Checklist:
    fix: str
    questions: list[Question]

    @property
    def verdict(self) -> str:
        """The id of a question that passes; or keep, or unknown."""
        for question in self.questions:
            if question.result == "pass":
                return question.id
        return "keep" if all(q.result == "fail" for q in self.questions) else "unknown"

    @property
    def reason(self) -> Item | None:
        """The first item that keeps the fix. None if it may go, or if nothing was asked."""
        items = [item for question in self.questions for item in question.items]
        wanted = {"keep": "fail", "unknown": "unknown"}.get(self.verdict)
        return next((item for item in items if item.result == wanted), None)

    @property
    def exit_code(self) -> Exit:
        return {"keep": Exit.PROBLEM, "unknown": Exit.UNDETERMINED}.get(self.verdict, Exit.FINE)
