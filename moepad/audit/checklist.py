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

    id: Literal["redundant", "safe-to-revert"]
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
        """redundant, safe-to-revert, keep or unknown."""
        for question in self.questions:
            if question.result == "pass":
                return question.id
        return "keep" if all(q.result == "fail" for q in self.questions) else "unknown"

    @property
    def exit_code(self) -> Exit:
        return {"keep": Exit.PROBLEM, "unknown": Exit.UNDETERMINED}.get(self.verdict, Exit.FINE)
