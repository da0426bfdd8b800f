"""The manual's chart of one layer's times."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from tools.bench import decode_tables
from tools.bench.layouts import DECODE, TOKENS
from tools.bench.speed import EP, Timed

_MODEL = "Qwen3-235B"
# By format and whether it is on Marlin.
_PANELS = {
    ("block FP8", False): "Block FP8, default install",
    ("int4", False): "int4, default install (Humming)",
    ("int4", True): "int4, without Humming (Marlin)",
}


def draw(run: dict[str, Any], file: Path) -> None:
    layers = {(t.format, t.marlin): t for t in map(Timed, run["alignment"]) if _MODEL in t.title}
    decoded = decode_tables.layers(run)
    figure = Figure(figsize=(8.4, 2.5), layout="constrained")
    with rc_context({"font.size": 8.5, "svg.fonttype": "none", "svg.hashsalt": "moepad"}):
        panels = figure.subplots(1, len(_PANELS), sharey=True)
        for axes, (key, title) in zip(panels, _PANELS.items(), strict=True):
            timed = layers[key]
            lines = {"stock TP": (["stock"], "#777777", "--"), "stock EP": (EP, "#e69f00", ":")}
            lines |= {"fast: widths and tiles": (["fast"], "#0072b2", "-")} if timed.acts else {}
            for label, (variants, colour, style) in lines.items():
                times = [timed.us(tokens, *variants) for tokens in TOKENS]
                axes.loglog(TOKENS, times, style, color=colour, label=label)
            for own in (each for each in decoded if each.own.title == timed.title):
                times = [own.ours(tokens) for tokens in DECODE]
                axes.loglog(DECODE, times, color="#009e73", label="fast: decode kernel")
            axes.set(title=title, xlabel="tokens in the step")
            for axis, ticks in (
                (axes.xaxis, (1, 8, 64, 512, 4096)),
                (axes.yaxis, (30, 100, 300, 1000)),
            ):
                axis.set_ticks(ticks, map(str, ticks))
                axis.set_minor_locator(NullLocator())
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].set_ylabel("µs, slowest of 8 GPUs")
        panels[0].legend(frameon=False)
        figure.savefig(file, metadata={"Date": None, "Creator": None})
