"""`moepad check` for a person."""

import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from moepad.preflight import Finding, Report
from moepad.preflight.findings.assess import Assessment
from moepad.preflight.findings.report import aiter_pads
from moepad.preflight.fleet import Row
from moepad.preflight.releases import KNOWN
from moepad.preflight.rules.sizes import StockLayer
from moepad.shared.text import printable

BAR, WIDTH = 32, 100


def render(report: Report) -> str:
    result = report.result
    if result is None:
        blocks = [[f"{report.source}: {report.summary}"]]
    else:
        blocks = [list(_heading(report, result))]
        blocks += _ranking(report) if report.ranking else _one_layout(report, result)
        notes = list(report.assumptions)
        if report.ignored_flags:
            notes.append("no bearing on padding: " + " ".join(report.ignored_flags))
        blocks.append([_wrap(note, "Note: ") for note in notes])
        standing = "the best" if len(_best(report)) == 1 else "one of the best"
        best = f" ({result.d.layout.name}, {standing})" if report.ranking else ""
        blocks.append([_wrap(report.summary, f"Result{best}: ")])
    text = "\n\n".join("\n".join(block) for block in blocks if block)
    encoding = sys.stdout.encoding or "ascii"
    return text.encode(encoding, "replace").decode(encoding)


def _verdict(row: Row) -> str:
    return "needs-plugin" if row.verdict == "clean" and row.report.needs_plugin else row.verdict


def render_rows(rows: Sequence[Row]) -> str:
    """One line for each deployment, GPU and release; then each different result once."""
    cells = [["deployment", "gpu", "vllm", "layout", "backend", "verdict", "findings"]]
    said: dict[str, list[int]] = {}
    for number, row in enumerate(rows, 1):
        result, report = row.report.result, row.report
        layer = result and (result.aligned or result.layer)
        facts = ["-"] * 4
        if result:
            d, backend = result.d, layer.backend.name if layer else "-"
            facts = [
                d.gpu.name,
                KNOWN[d.release] + "?" * report.release_assumed,
                d.layout.name,
                backend,
            ]
        ids = dict.fromkeys(f.id for f in report.findings if f.severity != "note")
        cells.append([f"{number}. {row.name}", *facts, _verdict(row), " ".join(ids)])
        cure = "".join(f"; try {report.flags_for(other)}" for other in report.alternatives[:1])
        result_line = str(row.error or report.summary + cure * (report.exit_code == 1))
        for words in (
            result_line,
            *(note for note in report.assumptions if note not in report.doubts),
        ):
            said.setdefault(words, []).append(number)
    notes = [
        _wrap(f"{', '.join(map(str, numbers))}: {words}", "  ") for words, numbers in said.items()
    ]
    counts = Counter(map(_verdict, rows))
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    return printable("\n".join([*_table(cells), "", *notes, "", f"Result: {tally}"]))


def _wrap(text: str, lead: str) -> str:
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _heading(report: Report, result: Assessment) -> Iterator[str]:
    d, model = result.d, result.d.model
    layout = f"{d.layout.gpus} GPUs" if report.ranking else d.layout.name
    yield f"Model    {report.source} ({model.model_type})"
    yield f"Experts  {model.experts} in each of {model.moe_layers} layers, {d.format_name}"
    yield f"Serving  {layout} on {d.gpu.name}, vLLM {KNOWN[d.release]}"
    if result.layer and not report.ranking:
        yield f"Backend  {result.layer.backend.name}"


def _one_layout(report: Report, result: Assessment) -> list[list[str]]:
    blocks = [list(_sizes(result.layer)), list(_costs(result.layer))] if result.layer else []
    if not (price := report.price):
        blocks.append([f"Weights  about {result.weights_gib:,.1f} GiB on each GPU"])
    blocks += [list(finding_lines(finding)) for finding in result.findings]
    if price:
        blocks.append([_wrap(str(price), "Price    ")])
    if report.alternatives:
        rows = [["  " + report.flags_for(other), _remark(other)] for other in report.alternatives]
        blocks.append(
            [
                "No error on stock vLLM, on the same GPUs (in place of your layout flags):",
                *_table(rows),
            ]
        )
    return blocks


def _remark(other: Assessment) -> str:
    warnings = [finding.id for finding in other.findings if finding.severity == "warning"]
    advised = f"; use the plugin for {', '.join(warnings)}" if warnings else ""
    return f"# {other.padding_gib:.1f} GiB of padding{advised}"


def _bar(live: int, allocated: int) -> str:
    filled = round(BAR * live / allocated)
    filled = min(max(filled, live > 0), BAR - (live < allocated))  # Any amount shows.
    return "#" * filled + "." * (BAR - filled)


def _sizes(layer: StockLayer) -> Iterator[str]:
    rows = [("hidden", layer.hidden.logical, layer.hidden.live, layer.hidden.allocated)]
    for live, run in groupby(range(len(layer.live)), layer.live.__getitem__):
        first, *more = run
        ranks = f", ranks {first}-{more[-1]}" if more else f", rank {first}"
        label = "intermediate" + ranks * (len(set(layer.live)) > 1)
        rows.append((label, layer.fullest.logical, live, layer.fullest.allocated))
    width = max(len(row[0]) for row in rows)
    yield f"{'':{width}}  logical   live  allocated  (# live, . padding)"
    for label, logical, live, allocated in rows:
        yield f"{label:{width}}  {logical:7}  {live:5}  {allocated:9}  {_bar(live, allocated)}"


def _costs(layer: StockLayer) -> Iterator[str]:
    least, most = (f"{pick(layer.padding_gib):.2f}" for pick in (min, max))
    lost = most if least == most else f"{least} to {most}"
    yield f"Padding  {lost} GiB of the experts' {layer.gib(*layer.allocated):.2f} GiB on each GPU"
    if pads := aiter_pads(layer):
        yield (
            "AITER    hidden_pad {hidden_pad}; intermediate_pad {intermediate_pad_stock} stock, "
            "{intermediate_pad_fixed} fixed"
        ).format(**pads)


def finding_lines(finding: Finding) -> Iterator[str]:
    yield _wrap(f"{finding.id}: {finding.detail}", f"{finding.severity:9}")
    yield _wrap(finding.symptom, " " * 9)
    if finding.severity != "note":
        yield _wrap(finding.plugin, " " * 9)
    yield " " * 9 + finding.upstream


def _best(report: Report) -> list[str]:
    return [each.d.layout.flags for each in report.ranking if report.place_of(each) == 1]


def _ranking(report: Report) -> list[list[str]]:
    rows = [["#", "layout", "verdict", "backend", "intermediate", "padding", "weights", "findings"]]
    places = Counter(map(report.place_of, report.ranking))
    for each in report.ranking:
        layer = each.aligned or each.layer
        rows.append(
            [
                f"{report.place_of(each)}{'=' * (places[report.place_of(each)] > 1)}",
                each.d.layout.name,
                each.verdict.value,
                layer.backend.name if layer else "-",
                f"{layer.fullest.live} in {layer.fullest.allocated}" if layer else "-",
                f"{each.padding_gib:.1f} GiB" if layer else "-",
                f"{each.weights_gib:.1f} GiB",
                " ".join(f.id for f in each.findings if f.severity != "note"),
            ]
        )
    first, *tied = _best(report)
    best = [f"Best: {first}", *(f"  or: {flags}" for flags in tied)]
    best += ["These tie on errors and padding. Speed is not compared."] * bool(tied)
    return [
        _table(rows),
        [_wrap(why, f"Impossible: {layout.name}: ") for layout, why in report.impossible.items()],
        best * (report.exit_code == 0),
    ]


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
