"""The page of the hunt's results."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from tools.hunt.grid import HuntLayout
from tools.hunt.judge import HuntResults, SideResult, checked, outcome

_HEAD = """\
# The hunt

`make hunt` measured {count} seeded layouts on one {devices}, with vLLM {vllm}'s real kernels, by
[`moepad prove`'s method](../prove.md#the-moe-layers). `tests/stored/hunt.jsonl` has each of them.
*Refused* stops before any weight is read, *crashed* stops later, and *wrong* gives no error at all.

The default kernels include Humming, DeepGEMM and FlashInfer, as in the official image. A chosen
kernel other than the last two ran with `VLLM_USE_DEEP_GEMM=0`. FlashInfer's kernels for 4-bit
weights have not run, and vLLM picks none of them on Hopper."""
_COLUMNS = "Layouts | Stock | With the plugin | Largest error when right"


def _section(point: HuntLayout) -> str:
    if point.layer != "experts":
        return "Shared experts and dense MLPs"
    if point.fast:
        return "Experts under `fast`, the integers with Humming hidden"
    if point.uneven:
        return "Experts on EP ranks that do not divide them"
    return f"Experts on {'the default kernels' if point.backend == 'auto' else 'a chosen kernel'}"


def _kernel(row: SideResult) -> str:
    """The class of experts; or a linear layer's kernels, if its method has any."""
    first, *rest = row["kernel"].split(", ")
    names = [name for name in rest if name.endswith("Kernel")] or [first]
    return " and ".join(re.sub("(Experts|(MM)?(Linear)?Kernel)", "", name) for name in names)


def _cells(rows: Sequence[dict[str, SideResult]]) -> str:
    tallies = [Counter(outcome(row[side]) for row in rows) for side in ("stock", "plugin")]
    cells = [
        ", ".join(f"{n} {word}" for word, n in sorted(t.items(), key=lambda i: i[0] != "right"))
        for t in tallies
    ]
    errors = [row["plugin"]["max_error"] for row in rows if row["plugin"]["kind"] == "ok"]
    return " | ".join((str(len(rows)), *cells, f"{max(errors):.1%}" if errors else ""))


def page(points: Sequence[HuntLayout], results: HuntResults) -> Iterator[str]:
    rows = [results[point.id] for point in points]
    cards = sorted({re.findall(r"\b[A-Z]+\d+\w*", row["plugin"]["device"])[0] for row in rows})

    def table(heading: str, group_of: Callable[[HuntLayout], str]) -> Iterator[str]:
        groups: dict[str, list[dict[str, SideResult]]] = {}
        for point in points:
            groups.setdefault(group_of(point), []).append(results[point.id])
        yield f"\n| {heading} | {_COLUMNS} |\n" + "|---" * 5 + "|"
        yield from (f"| {name} | {_cells(own)} |" for name, own in sorted(groups.items()))

    yield _HEAD.format(count=len(rows), devices=" or ".join(cards), **rows[0]["stock"])
    yield from table("Layers", _section)
    yield f"| **All** | {_cells(rows)} |"
    yield from table("Format", lambda point: point.format)
    yield from table(
        "Kernel with the plugin", lambda point: _kernel(results[point.id]["plugin"]) or "none"
    )
    yield "\n## What the plugin refuses\n"
    yield "| Finding of `moepad check` | Layouts | Such as |\n|---|---|---|"
    left: dict[str, list[str]] = {}
    for point in points:
        if outcome(row := results[point.id]["plugin"]) != "right":
            findings = checked(point, row).findings
            ids = [each.id for each in findings if each.severity == "error" and not each.handled]
            left.setdefault(f"`{ids[0]}`" if ids else "None", []).append(point.id)
    for finding, ids in sorted(left.items()):
        yield f"| {finding} | {len(ids)} | `{ids[0]}` |"
