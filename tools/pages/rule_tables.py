"""The second part of the reference, from the rules of `moepad check`."""

import inspect
from collections.abc import Iterable, Iterator

from moepad.preflight.findings import fit, model_faults, shares, speed, w4a8
from moepad.preflight.findings.around import WHEN
from moepad.preflight.findings.faults import FAULTS
from moepad.preflight.findings.hazards import HAZARDS
from moepad.preflight.findings.limits import OTHER_LIMITS
from moepad.preflight.rules.rounding import AFTER_LOADING, AT_CREATION
from moepad.preflight.rules.sizes import LOW_LATENCY_HIDDEN
from moepad.shared.kernels import KERNELS
from moepad.shared.registry import FIX_IDS


def _table(title: str, head: str, rows: Iterable[Iterable[object]]) -> Iterator[str]:
    yield f"\n{title}\n\n| {head} |\n" + "|---" * len(head.split("|")) + "|"
    for row in rows:
        yield f"| {' | '.join(' '.join(str(cell).split()) for cell in row)} |"


def _names(names: Iterable[object]) -> str:
    return ", ".join(map(str, names)) or "any"


def lines() -> Iterator[str]:
    yield "\n## What each backend pads to\n"
    yield "Sizes are rounded up to these multiples, the intermediate size on each rank."
    yield "The first row that fits holds, and a backend with none does not pad. Before that:\n"
    yield "- DeepEP's high-throughput and v2 modes round the hidden size to 256."
    yield f"- Its low-latency mode and NIXL round it to the next of {_names(LOW_LATENCY_HIDDEN)}."
    yield "- From 0.31, a backend named by `--moe-backend` gets FP8 in whole blocks of 128."
    yield "- Without expert parallelism, Kimi-K3 widens its experts to 256 for each TP rank.\n"
    yield "Humming pads again inside its own library, which the figures leave out."
    for title, table in (
        ("### When the weights are created", AT_CREATION),
        ("### Once they have loaded, unless they are FP8 in blocks", AFTER_LOADING),
    ):
        rows = (
            (
                storage,
                _names(rule.backends) or "any",
                rule.when.words,
                rule.hidden,
                rule.intermediate,
            )
            for storage, rules in table.items()
            for rule in rules
        )
        yield from _table(title, "Weights | Backends | Only if | Hidden | Intermediate", rows)
    yield "\n## Findings\n\nEach links its report or source. A bold id has a fix of that name."
    by_name = (*model_faults.WITH_A_FIX, *model_faults.WITHOUT_A_FIX, *HAZARDS)
    rules = FAULTS | {rule.__name__.replace("_", "-"): rule for rule in by_name}
    described = {name: inspect.getdoc(rule) for name, rule in rules.items()}
    described |= WHEN | shares.WHEN | w4a8.WHEN | {fit.DOES_NOT_FIT: fit.WHEN}
    described["no-backend"] = "Error: no kernel accepts the model, layout and flags."
    described |= speed.WHEN
    yield from _table(
        "### Faults", "Id | When", ((_id(name), doc) for name, doc in described.items())
    )
    tiles = (
        (
            _id(tile.finding),
            "error" if tile.certain else "warning",
            _names(tile.kinds),
            kernel.name,
            tile.only_if,
            f"{tile.intermediate}" + (f"; hidden: {tile.hidden}" if tile.hidden > 1 else ""),
        )
        for kernel in KERNELS
        for tile in kernel.tiles
    )
    others = (
        (_id(x.id), x.severity, _names(x.formats), _names(x.backends), x.when.words, x.multiple)
        for x in OTHER_LIMITS
    )
    head = "Id | Severity | Formats | Backends | Only if | Needs a multiple of"
    yield from _table("### Sizes that a kernel cannot take", head, (*tiles, *others))
    yield "\n`nvfp4-at-load` is an error: quantising to NVFP4 at load needs a multiple of 16."


def _id(name: str) -> str:
    return f"**`{name}`**" if name in FIX_IDS else f"`{name}`"
