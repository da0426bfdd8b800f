"""Reads the times with the decode kernel: a whole engine's, and those of single layers."""

from collections import Counter
from collections.abc import Iterator
from statistics import geometric_mean, median
from typing import Any

from tools.bench.layouts import DECODE
from tools.bench.speed import EP, Timed, table

Entry = dict[str, Any]
_NOISE_US = 30


class Decoded:
    """One entry of the benchmark's `decoding`, and that of `alignment` for the same layer."""

    def __init__(self, entry: Entry, run: Entry) -> None:
        self.own = Timed(entry | {"acts": True})
        others = (
            each for each in map(Timed, run.get("alignment", ())) if each.title == self.own.title
        )
        self._both = [self.own, *others]

    def ours(self, tokens: int) -> float:
        return self.own.us(tokens, "fast")

    def stock(self, tokens: int) -> float:
        """The fastest of TP and EP, on any kernel, in either measurement."""
        return min(each.us(tokens, "default", *EP) for each in self._both)

    def gain(self, *tokens: int) -> float:
        return geometric_mean(self.stock(n) / self.ours(n) for n in tokens)


def layers(run: Entry) -> list[Decoded]:
    return [Decoded(entry, run) for entry in run["decoding"]]


def _layer_row(layer: Decoded) -> Iterator[str]:
    yield layer.own.title
    yield from (" / ".join(f"{us(n):.0f}" for n in DECODE) for us in (layer.stock, layer.ours))
    yield from (f"{layer.gain(1):.2f}", f"{layer.gain(*DECODE):.2f}")
    yield f"{min(layer.own.us(n, 'default') / layer.ours(n) for n in DECODE):.2f}"
    yield f"{layer.own.entry['choosing_seconds']:.1f} s"


def engine_rows(run: Entry) -> Iterator[tuple[str, ...]]:
    """The requests at once, stock's and `fast`'s medians with their ranges, and the gain."""
    stock, fast = (each["tokens_a_second"] for each in run["engines"])
    for requests in stock:
        both = (stock[requests], fast[requests])
        cells = (f"{median(each):.0f} ({min(each):.0f} to {max(each):.0f})" for each in both)
        yield requests, *cells, f"{median(both[1]) / median(both[0]):.2f}"


def _profile_rows(run: Entry) -> Iterator[tuple[str, ...]]:
    stock, fast = (Counter(each["profile"]) for each in run["engines"])
    for name in stock | fast:
        if abs(stock[name] - fast[name]) > _NOISE_US:
            yield f"`{name}`", str(stock[name]), str(fast[name])
    yield "All kernels", str(sum(stock.values())), str(sum(fast.values()))


def _engine_tables(run: Entry) -> Iterator[str]:
    yield from table(
        f"A whole engine: tokens a second of {run['engines'][0]['model']} in block FP8",
        "Requests at once | Stock | `fast` | Times as fast",
        engine_rows(run),
    )
    yield from table(
        "The kernels whose time changes, in microseconds for a step of one request",
        "Kernel | Stock | `fast`",
        _profile_rows(run),
    )


def _layer_table(run: Entry) -> Iterator[str]:
    yield from table(
        f"One layer with the decode kernel, at {' / '.join(map(str, DECODE))} tokens",
        "Layer | The best stock time, µs | `fast`, µs | Times as fast at 1 | From 1 to 64 | "
        "Over TP, at worst | Start-up",
        map(_layer_row, layers(run)),
    )


def tables(run: Entry) -> Iterator[str]:
    if "engines" in run:
        yield from _engine_tables(run)
    if "decoding" in run:
        yield from _layer_table(run)


def headline(run: Entry) -> Iterator[str]:
    """The README's sentences: the engine's figure, and the range over the layers."""
    stock, fast = (median(each["tokens_a_second"]["1"]) for each in run["engines"])
    yield f"**{fast / stock:.2f} times as fast**: {fast:.0f} tokens a second against {stock:.0f}"
    for tokens, words in (((1,), "at one token"), (DECODE, "from 1 to 64 tokens")):
        gains = [each.gain(*tokens) for each in layers(run)]
        yield f"{min(gains):.1f} to {max(gains):.1f} times as fast {words}"
