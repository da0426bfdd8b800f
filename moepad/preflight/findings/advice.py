"""Other ways to serve the same model on the same GPUs."""

from dataclasses import replace
from math import log2

from moepad.preflight.findings.assess import Assessment, Verdict, assess
from moepad.preflight.inputs.layout import Layout, rearrangements, why_impossible
from moepad.preflight.names import Request
from moepad.preflight.releases import Span
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.priorities import REQUESTS

SUGGESTIONS = 3


def why_not_possible(d: Deployment, layout: Layout) -> str | None:
    if layout.pcp > 1 and layout.dp > 1 and d.release in Span(26, 29):
        return "this vLLM takes no DP together with PCP"
    return why_impossible(d.model, layout, d.serve.eplb, d.serve.redundant_experts)


def survey(d: Deployment, ranks: int) -> tuple[list[Assessment], dict[Layout, str]]:
    """Every TP x DP of `ranks`, best first, and why the others are impossible."""
    possible, impossible = [], {}
    for layout in rearrangements(d.layout, ranks):
        if reason := why_not_possible(d, layout):
            impossible[layout] = reason
        else:
            possible.append(assess(replace(d, serve=d.serve._replace(layout=layout))))
    order = list(Verdict)
    possible.sort(key=lambda a: (order.index(a.verdict), a.open_warnings, round(a.padding_gib, 2)))
    return possible, impossible


def alternatives(current: Assessment) -> list[Assessment]:
    """The nearest layouts that are clean on stock vLLM; failing those, other backends."""
    d = replace(current.d, seen=None, acted=None)
    wrong = current.verdict in (Verdict.BROKEN, Verdict.MENDED) or current.open_warnings
    if not wrong and not any(finding.id == "padding-waste" for finding in current.findings):
        return []

    def better(other: Assessment) -> bool:
        clean = other.verdict is Verdict.CLEAN and not other.open_warnings
        return clean and bool(wrong or other.padding_gib <= current.padding_gib * 0.75)

    def distance(other: Assessment) -> tuple[float, float]:
        layout = other.d.layout
        steps = abs(log2(layout.tp / d.layout.tp)) + ((layout.ep > 1) != (d.layout.ep > 1))
        return steps, other.padding_gib

    found = sorted(filter(better, survey(d, d.layout.tp * d.layout.dp)[0]), key=distance)
    if wrong and not found:
        names = [
            name
            for name in (Request.AUTO, *REQUESTS[d.quant.storage])
            if name is not Request.EMULATION
        ]
        others = (assess(replace(d, serve=d.serve._replace(moe_backend=name))) for name in names)
        found = list(filter(better, others))
    return found[:SUGGESTIONS]
