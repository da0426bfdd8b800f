"""`moepad check` for a person."""

import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from moepad.cli import output
from moepad.preflight import Finding, Report
from moepad.preflight.findings.assess import Assessment
from moepad.preflight.findings.report import aiter_pads
from moepad.preflight.fleet import Row
from moepad.preflight.releases import KNOWN
from moepad.preflight.rules.sizes import StockLayer
from moepad.shared.errors import Exit
from moepad.shared.text import printable

BAR, WIDTH, LAYOUTS_SHOWN = 32, 100, 5
_MEANINGS = {"error": Exit.PROBLEM, "warning": Exit.UNDETERMINED, "mended": Exit.FINE}


def render(report: Report, code: Exit, verbose: bool = False) -> str:
    """The answer, then what was checked, the findings, the sizes and what else would work."""
    result = report.result
    lead = f"Result ({result.d.layout.name}): " if result and report.ranking else "Result: "
    blocks = [[output.answer(report.summary, code, lead), *_best(report)]]
    if result is None:
        blocks += [[f"Model    {report.source}"], *_findings(report.findings, verbose)]
    else:
        blocks.append(list(_heading(report, result)))
        blocks += _ranking(report, verbose) if report.ranking else []
        blocks += _findings(report.findings, verbose)
        blocks += [] if report.ranking else _one_layout(report, result)
    notes = [note for note in report.assumptions if note not in report.doubts]
    if report.ignored_flags:
        notes.append("no bearing on padding: " + " ".join(report.ignored_flags))
    blocks.append([_wrap(note, "Note: ") for note in notes])
    text = "\n\n".join("\n".join(block) for block in blocks if block)
    encoding = sys.stdout.encoding or "ascii"
    return text.encode(encoding, "replace").decode(encoding)


def _label(word: str) -> str:
    padding = " " * (9 - len(word))
    return (output.coloured(word, _MEANINGS[word]) if word in _MEANINGS else word) + padding


def _findings(findings: Sequence[Finding], verbose: bool) -> list[list[str]]:
    """Those that are left in full, then a line for each that the plugin mends, then the notes."""
    notes = [each for each in findings if each.severity == "note"]
    mended = [each for each in findings if each.handled and each not in notes]
    left = [each for each in findings if each not in notes and each not in mended]
    blocks = [list(finding_lines(each, "error" if each.is_fatal else "warning")) for each in left]
    if verbose:
        blocks += [list(finding_lines(each, "mended")) for each in mended]
    else:
        blocks.append([f"{_label('mended')}{each.id}: {each.detail}" for each in mended])
    return blocks + [list(finding_lines(each, "note")) for each in notes]


def _verdict(row: Row) -> str:
    if row.verdict == "mended" and row.report.left_out:
        return "checked-in-part"
    return "needs-plugin" if row.verdict == "clean" and row.report.needs_plugin else row.verdict


def render_rows(rows: Sequence[Row], code: Exit) -> str:
    """The tally; a line for each deployment, GPU and release; then each different result once."""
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
                f"{KNOWN[d.release]}?" if report.release_assumed else KNOWN[d.release],
                d.layout.name,
                backend,
            ]
        ids = dict.fromkeys(f.id for f in report.findings if f.severity != "note")
        cells.append([f"{number}. {row.name}", *facts, _verdict(row), " ".join(ids)])
        result_line = str(row.error or report.summary)
        if report.exit_code == Exit.PROBLEM and report.alternatives:
            result_line += f"; try {report.flags_for(report.alternatives[0])}"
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
    details = printable("\n".join([*_table(cells), "", *notes]))
    return f"{output.answer(tally, code)}\n\n{details}"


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
        label = f"intermediate{ranks}" if len(set(layer.live)) > 1 else "intermediate"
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


def finding_lines(finding: Finding, word: str) -> Iterator[str]:
    yield _label(word) + _wrap(f"{finding.id}: {finding.detail}", " " * 9).lstrip()
    yield _wrap(finding.symptom, " " * 9)
    if finding.severity != "note":
        yield _wrap(finding.plugin, " " * 9)
    yield " " * 9 + finding.upstream


def _best(report: Report) -> list[str]:
    best = [each.d.layout.flags for each in report.ranking if report.place_of(each) == 1]
    if not best or report.exit_code == Exit.PROBLEM:
        return []
    return [f"Best: {best[0]}", *(f"  or: {flags}" for flags in best[1:])]


def _ranking(report: Report, verbose: bool) -> list[list[str]]:
    rows = [["#", "layout", "verdict", "backend", "intermediate", "padding", "weights", "findings"]]
    places = Counter(map(report.place_of, report.ranking))
    shown = report.ranking if verbose else report.ranking[:LAYOUTS_SHOWN]
    for each in shown:
        place = report.place_of(each)
        layer = each.aligned or each.layer
        rows.append(
            [
                f"{place}=" if places[place] > 1 else str(place),
                each.d.layout.name,
                _verdict(Row("", replace(report, result=each))),
                layer.backend.name if layer else "-",
                f"{layer.fullest.live} in {layer.fullest.allocated}" if layer else "-",
                f"{each.padding_gib:.1f} GiB" if layer else "-",
                f"{each.weights_gib:.1f} GiB",
                " ".join(f.id for f in each.findings if f.severity != "note"),
            ]
        )
    order = (
        "Ranked by faults, then padding, then the fewest PP stages and DP engines; not by speed."
    )
    impossible = list(report.impossible.items())
    impossible = impossible if verbose else impossible[: LAYOUTS_SHOWN - len(shown)]
    hidden = len(report.ranking) + len(report.impossible) - len(shown) - len(impossible)
    return [
        [*_table(rows), *(_wrap(why, f"Impossible: {each.name}: ") for each, why in impossible)],
        [order, f"--verbose shows {hidden} more."] if hidden else [order],
    ]


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
