"""The pages of the stored benchmark, and the wins from which `moepad check` advises."""

import copy
import json
from collections.abc import Iterator

from moepad.preflight.findings.wins import Win
from tools.bench import commands, decode_tables, speed, tables
from tools.bench.layouts import DECODE, TOKENS
from tools.bench.plan import ON_REAL_KERNELS
from tools.bench.speed import Timed
from tools.bench.store import BenchRun


def speed_page(run: BenchRun) -> Iterator[str]:
    versions = run["versions"]
    yield "# Times of the experts\n"
    yield f"`make bench` measured these on an {run['device']}, with vLLM {versions['vllm']},"
    yield f"torch {versions['torch']} and FlashInfer {versions['flashinfer']}."
    yield "[speed.md](../speed.md#method) has the method."
    yield from decode_tables.tables(run)
    yield from speed.tables(run["alignment"])


def overhead_page(run: BenchRun) -> Iterator[str]:
    yield "# Overhead of the fixes and the commands\n"
    yield "`make bench` measured these. [cost.md](../cost.md#overhead) has the method.\n"
    yield from tables.lines({key: run[key] for key in run.keys() - ON_REAL_KERNELS.keys()})
    yield from commands.tables(run["commands"])


def _changes(timed: Timed) -> Iterator[tuple[tuple[str, ...], str, str]]:
    """The first fields of a Win, then the variant that it is about and the one that it replaces."""
    kernels, widths = timed.entry["backends"], timed.entry["widths"]
    slow = kernels["default"] == "TRITON" and widths["default"] % 128
    states = {"default": "slow" if slow else "plain"} | ({"fast": "fast"} if timed.acts else {})
    for rival, state in states.items():
        now = (timed.format, kernels[rival], state)
        for variant in kernels.keys() & set(speed.EP):
            yield (*now, "ep", kernels[variant]), variant, rival
        if timed.acts and rival == "default":
            moves = any(own["fast"] != own["default"] for own in (kernels, widths))
            yield (*now, "columns" if moves else "tiles", kernels["fast"]), "fast", rival


def _with_the_decode_kernel(timed: Timed, run: BenchRun) -> Timed:
    """The same layer, with `fast` as a server has it, where that was timed."""
    entry = copy.deepcopy(timed.entry)
    for layer in decode_tables.layers(run):
        if layer.own.title == timed.title:
            for tokens in DECODE:
                entry["us"][str(tokens)]["fast"] = layer.ours(tokens)
    return Timed(entry)


def wins(run: BenchRun) -> Iterator[Win]:
    """A change counts at a batch size only if it won there on every layer of its kind. To
    replace `fast` it must beat the decode kernel, which `fast` itself gets no credit for, since it
    does not cover every layer."""
    kinds: dict[tuple[str, ...], list[tuple[Timed, str, str]]] = {}
    for timed in map(Timed, run["alignment"]):
        for key, variant, rival in _changes(timed):
            own = _with_the_decode_kernel(timed, run) if rival == "fast" else timed
            kinds.setdefault(key, []).append((own, variant, rival))
    for (format, kernel, state, change, new), layers in sorted(kinds.items()):
        won = [n for n in TOKENS if all(n in t.wins(a, b) for t, a, b in layers)]
        lost = [n for n in TOKENS if all(n in t.wins(b, a) for t, a, b in layers)]
        if gains := [ratio for t, a, b in layers for ratio in t.ratios(a, [b], won)]:
            gain = " to ".join(dict.fromkeys(f"{end(gains):.1f}" for end in (min, max)))
            yield Win(format, kernel, state, change, new, gain, speed.spans(won), speed.spans(lost))


def wins_json(run: BenchRun) -> str:
    card = run["device"].removeprefix("NVIDIA ").partition(" ")[0]
    return json.dumps({"card": card, "wins": [win._asdict() for win in wins(run)]}, indent=1)
