"""Checks the sweep's results against each other, and writes them up."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

SweepResults = dict[str, dict[str, Any]]
_HEAD = """\
# Which vLLM needs which fix

`make sweep` installs each official wheel in turn. It runs `moepad verify` on the cpu lane,
`moepad status`, and [the comparison](../developing.md#how-the-rules-are-checked) of `moepad check`
with that release. On the oldest and the newest it also tests every load path, and on every third an
engine of each padded architecture. Vendor kernels are stood in, so nothing here is a B200's or an
MI355X's result. A fix is *needed* where stock vLLM fails one of its cases and the plugin mends it.
"""
NEEDED, NOT_NEEDED, FAILED = "needed", "not needed", "FAILED"


def _cases(result: dict[str, Any], fix: str) -> list[dict[str, Any]]:
    return [case for case in result["verify"].get("cases", []) if case["fix"] == fix]


def _state(result: dict[str, Any], fix: str) -> str:
    verdicts = {case["verdict"] for case in _cases(result, fix)}
    if FAILED in verdicts or not verdicts & {"mended", "fixed upstream"}:
        return FAILED
    return NEEDED if "mended" in verdicts else NOT_NEEDED


def _releases(results: SweepResults, fix: str, state: str) -> str:
    """Those on which the fix is in that state, with neighbours joined."""
    groups = groupby(results, lambda release: _state(results[release], fix))
    runs = [list(releases) for found, releases in groups if found == state]
    return ", ".join(" to ".join(dict.fromkeys((run[0], run[-1]))) for run in runs)


def _agreement(
    results: SweepResults, ours: str, theirs: str, fix: str, key: str
) -> tuple[int, int]:
    """How many are equal, of the cases mended on one release that stock passes on the other."""
    stock = {case["id"]: case["stock"] for case in _cases(results[theirs], fix)}
    pairs = [
        (case["fixed"][key], stock[case["id"]][key])
        for case in _cases(results[ours], fix)
        if case["verdict"] == "mended" and (stock.get(case["id"]) or {}).get("kind") == "ok"
    ]
    return sum(bool(a) and a == b for a, b in pairs), len(pairs)


def agreements(results: SweepResults) -> Iterator[tuple[str, int, int]]:
    for fix in ("finalize-width", "aiter-intermediate-pad", "reload-padding", "lora-slice"):
        if _cases(results["0.32.0"], fix):  # a retired fix has none
            counts = _agreement(results, "0.32.0", "0.35.0", fix, "digest")
            yield f"`{fix}` on 0.32.0 | stock 0.35.0 | outputs", *counts
    older = (name for name in results if name.startswith("0.2") and name < "0.29")
    for release in (name for name in older if _cases(results[name], "gate-up-padding")):
        counts = _agreement(results, release, "0.29.0", "gate-up-padding", "weights_digest")
        yield f"`gate-up-padding` on {release} | stock 0.29.0 | converted weights", *counts


def problems(results: SweepResults) -> Iterator[str]:
    for release, result in results.items():
        for command, found in result.items():
            if found["exit"]:
                yield f"{release}: {command} exited {found['exit']}"
        for fix in result["status"].get("fixes", []):
            if (fix["state"] == "active") != (_state(result, fix["id"]) == NEEDED):
                yield f"{release}: status says {fix['id']} is {fix['state']}, and verify differs"
    for what, equal, total in agreements(results):
        if not 0 < equal == total:
            yield f"{what}: {equal} of {total} are equal"


def page(results: SweepResults) -> Iterator[str]:
    cases = (case for result in results.values() for case in result["verify"].get("cases", []))
    fixes = list(dict.fromkeys(case["fix"] for case in cases))
    yield _HEAD
    yield "| Fix | Needed on | Not needed on |\n|---|---|---|"
    for fix in fixes:
        needed, not_needed, failed = (
            _releases(results, fix, state) for state in (NEEDED, NOT_NEEDED, FAILED)
        )
        warning = f" **FAILED on {failed}**" if failed else ""
        yield f"| `{fix}`{warning} | {needed} | {not_needed} |"
    yield "\n## `moepad check` against each release\n"
    yield "| vLLM | Layouts | Resharded | Architectures | Whole models | Disagreements |"
    yield "|---" * 6 + "|"
    for release, result in results.items():
        version = result["verify"].get("versions", {}).get("vllm", release)
        check = result["preflight"]
        keys = ("compared", "aligned", "architectures", "whole_models")
        cells = (version, *map(check.get, keys), len(check.get("disagreements", [])))
        yield f"| {' | '.join(map(str, cells))} |"
    yield "\n## Against upstream's own fixes\n"
    yield "The same inputs, in the cases that the plugin mends and the later release passes.\n"
    yield "| Ours | Upstream | Compared | Equal byte for byte |\n|---|---|---|---|"
    for what, equal, total in agreements(results):
        yield f"| {what} | {equal} of {total} |"


def write(target: Path, files: Sequence[Path]) -> int:
    if missing := [file.stem for file in files if not file.exists()]:
        print(f"No result for {', '.join(missing)}, so {target} stays as it is.")
        return 3
    results = {file.stem: json.loads(file.read_text()) for file in files}
    target.write_text("\n".join(page(results)) + "\n")
    found = list(problems(results))
    print(*found, f"Wrote {target}: {len(found)} problems.", sep="\n")
    return 1 if found else 0
