"""How far each probe of a layout is from TP1, and the measurement that follows from that."""

import math
from typing import Any, NamedTuple

from moepad.prove.results import UNKNOWN, Measurement

DRAFT = "the draft's "
"""The start of its modules' names."""


class ProbePoint(NamedTuple):
    module: str
    side: str
    """`input`, `output` or `logits`."""
    place: int
    """Among the tensors of that side."""
    limit: float
    chooses: bool = False
    """Whether the module chooses experts, or the tokens to attend to."""


class Difference(NamedTuple):
    probe: ProbePoint
    step: str
    """`prefill` or `decode`."""
    error: float
    """Of the worst channel, over the tokens. NaN if a value is, and infinite for another shape."""
    channel: int

    def __str__(self) -> str:
        where = f"the {self.probe.side} of {self.probe.module}"
        if not math.isfinite(self.error):
            fault = "NaN" if math.isnan(self.error) else "infinite, or of another shape"
            return f"{where}: {fault} in a {self.step}"
        return f"{where}: {self.error:.1%} in channel {self.channel} of a {self.step}"


class RankReport(NamedTuple):
    differences: list[Difference]
    """In the order in which the model runs."""
    missed: list[str]
    """The modules that ran less often than at TP1."""
    status: dict[str, Any]


def measurement(reports: list[RankReport]) -> Measurement:
    numbered = (each for report in reports for each in enumerate(report.differences))
    ordered = [difference for _, difference in sorted(numbered, key=lambda each: each[0])]
    missed = [module for report in reports for module in report.missed]
    if first := next((each for each in ordered if not each.error <= each.probe.limit), None):
        kind = "nan" if math.isnan(first.error) else "wrong"
        found = Measurement(kind, f"the first to differ from TP1 is {first}")
        found.max_error = first.error if math.isfinite(first.error) else None
        found.limit = first.probe.limit
    elif missed:
        found = Measurement(UNKNOWN, f"{missed[0]} ran less often than at TP1")
    elif not any(each.probe.side == "logits" for each in ordered):
        found = Measurement(UNKNOWN, "this vLLM ran the model past the proof's probes")
    else:
        worst = max(ordered, key=lambda each: each.error / each.probe.limit)
        modules = {each.probe.module for each in ordered}
        whose = " of the model and its draft" * any(each.startswith(DRAFT) for each in modules)
        words = f"{len(modules)} parts{whose} match TP1; nearest to its limit is {worst}"
        found = Measurement("ok", words)
        found.max_error, found.limit = worst.error, worst.probe.limit
    found.reference = "TP1"
    for report in reports:
        found.add_status(report.status)
    return found
