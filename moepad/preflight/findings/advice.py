"""Other ways to serve the same model on the same GPUs."""

from dataclasses import replace
from math import log2

from moepad.preflight.findings.assess import Assessment, Verdict, assess
from moepad.preflight.findings.fit import DOES_NOT_FIT
from moepad.preflight.inputs.layout import Layout, rearrangements, why_heads_unfit, why_impossible
from moepad.preflight.names import Request
from moepad.preflight.releases import Span
from moepad.preflight.rules.coverage import left_out
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.priorities import B12X_REQUESTS, REQUESTS

SUGGESTIONS = 3


def why_not_possible(d: Deployment, layout: Layout) -> str | None:
    if layout.pcp > 1 and layout.dp > 1 and d.release in Span(26, 29):
        return "this vLLM takes no DP together with PCP"
    return why_impossible(d.model, layout, d.serve.eplb, d.serve.redundant_experts)


Standing = tuple[int, int, bool, float, int, int]


def standing(result: Assessment) -> Standing:
    """The lower the better. Layouts with the same standing are a tie.

    Last comes the simplest layout: the fewest pipeline stages, then the fewest DP engines.
    """
    layout = result.d.layout
    verdict, unchecked = list(Verdict).index(result.verdict), any(left_out(result.d))
    return (
        verdict,
        result.open_warnings,
        unchecked,
        round(result.padding_gib, 1),
        layout.pp,
        layout.dp,
    )


def _why_dropped(result: Assessment) -> str:
    errors = (f for f in result.findings if f.id == DOES_NOT_FIT and f.severity == "error")
    return why_heads_unfit(result.d.model, result.d.layout.tp) or next(
        (f.detail for f in errors), ""
    )


def survey(
    d: Deployment, ranks: int, pipelines: bool = False
) -> tuple[list[Assessment], dict[Layout, str]]:
    """Every TP x DP of `ranks`, or with `pipelines` every TP x DP x PP, best first; and why the
    others are impossible."""
    deepest = min(ranks, d.model.around.layers) if pipelines else 1
    depths = (pp for pp in range(1, deepest + 1) if ranks % pp == 0)
    possible, impossible = [], {}
    for pp in depths:
        for layout in rearrangements(d.layout._replace(pp=pp * d.layout.pp), ranks // pp):
            if not (reason := why_not_possible(d, layout)):
                result = assess(replace(d, serve=d.serve._replace(layout=layout)))
                reason = _why_dropped(result)
            if reason:
                impossible[layout] = reason
            else:
                possible.append(result)
    return sorted(possible, key=standing), impossible


def alternatives(current: Assessment) -> list[Assessment]:
    """The nearest layouts that are clean on stock vLLM; failing those, other backends, and then
    pipelines."""
    d = current.d
    wrong = current.verdict in (Verdict.BROKEN, Verdict.MENDED) or current.open_warnings
    if not wrong and not any(finding.id == "padding-waste" for finding in current.findings):
        return []

    def better(other: Assessment) -> bool:
        clean = other.verdict is Verdict.CLEAN and not other.open_warnings
        # Another TP size would cut the parts that have no rules in another way.
        clean = clean and (other.d.layout.tp == d.layout.tp or not any(left_out(other.d)))
        return clean and bool(wrong or other.padding_gib <= current.padding_gib * 0.75)

    def distance(other: Assessment) -> tuple[float, float]:
        layout = other.d.layout
        steps = abs(log2(layout.tp / d.layout.tp)) + ((layout.ep > 1) != (d.layout.ep > 1))
        return steps, other.padding_gib

    ranks = d.layout.tp * d.layout.dp
    found = sorted(filter(better, survey(d, ranks)[0]), key=distance)
    if wrong and not found:
        names = [
            name
            for name in (Request.AUTO, *REQUESTS[d.quant.storage])
            if name not in (Request.EMULATION, *B12X_REQUESTS)
        ]
        others = (assess(replace(d, serve=d.serve._replace(moe_backend=name))) for name in names)
        found = list(filter(better, others))
    if current.verdict is Verdict.BROKEN and not found:
        found = sorted(filter(better, survey(d, ranks, pipelines=True)[0]), key=distance)
    return found[:SUGGESTIONS]
