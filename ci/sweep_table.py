"""Checks the sweep's results against each other and writes them up: PAGE RESULT.json..."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pages import rewrite_section

Results = dict[str, dict[str, Any]]
_HEAD = """\
## Which release needs which fix

`make sweep` writes this section. It installs each official wheel in turn and runs `moepad verify`
on the cpu lane, `moepad status`, and the comparison of `moepad check` with the release's own code.
On the oldest and the newest it also tests every load path, and on the newest the guard in whole
engines. On every third and the newest it runs an engine of each padded architecture that the
release can run on a CPU. Vendor kernels are stood in, so no cell is a B200's or an MI355X's result.

A cell counts the fix's cases that stock vLLM fails and the plugin mends. In a case that is not
reproduced the fix acts, but stock vLLM is right too: AITER's kernel for that shape bears the pad.
The last column has the layouts compared, those of them that `align-shards` acts on, the model
architectures whose experts were built, the models built whole, and the disagreements.
"""


def _cases(result: dict[str, Any], fix: str) -> list[dict[str, Any]]:
    return [case for case in result["verify"].get("cases", []) if case["fix"] == fix]


def _cell(result: dict[str, Any], fix: str) -> str:
    verdicts = [case["verdict"] for case in _cases(result, fix)]
    mended, upstream = verdicts.count("mended"), verdicts.count("fixed upstream")
    if "FAILED" in verdicts or not mended + upstream:
        return "**FAILED**"
    if not mended:
        return "fixed upstream"
    others = (name for name in ("fixed upstream", "not reproduced") if name in verdicts)
    return "; ".join([f"mends {mended}", *(f"{verdicts.count(name)} {name}" for name in others)])


def _agreement(results: Results, ours: str, theirs: str, fix: str, key: str) -> tuple[int, int]:
    """How many are equal, of the cases mended on one release that stock passes on the other."""
    stock = {case["id"]: case["stock"] for case in _cases(results[theirs], fix)}
    pairs = [
        (case["fixed"][key], stock[case["id"]][key])
        for case in _cases(results[ours], fix)
        if case["verdict"] == "mended" and (stock.get(case["id"]) or {}).get("kind") == "ok"
    ]
    return sum(bool(a) and a == b for a, b in pairs), len(pairs)


def agreements(results: Results) -> Iterator[tuple[str, int, int]]:
    for fix in ("finalize-width", "aiter-intermediate-pad", "reload-padding", "lora-slice"):
        if _cases(results["0.32.0"], fix):  # a retired fix has none
            counts = _agreement(results, "0.32.0", "0.35.0", fix, "digest")
            yield f"`{fix}` on 0.32.0 | stock 0.35.0 | outputs", *counts
    older = (name for name in results if name.startswith("0.2") and name < "0.29")
    for release in (name for name in older if _cases(results[name], "gate-up-padding")):
        counts = _agreement(results, release, "0.29.0", "gate-up-padding", "weights_digest")
        yield f"`gate-up-padding` on {release} | stock 0.29.0 | converted weights", *counts


def problems(results: Results) -> Iterator[str]:
    for release, result in results.items():
        for command, found in result.items():
            if found["exit"]:
                yield f"{release}: {command} exited {found['exit']}"
        for fix in result["status"].get("fixes", []):
            if (fix["state"] == "active") != _cell(result, fix["id"]).startswith("mends"):
                yield f"{release}: status says {fix['id']} is {fix['state']}, and verify differs"
    for what, equal, total in agreements(results):
        if not 0 < equal == total:
            yield f"{what}: {equal} of {total} are equal"


def page(results: Results) -> Iterator[str]:
    cases = (case for result in results.values() for case in result["verify"].get("cases", []))
    fixes = list(dict.fromkeys(case["fix"] for case in cases))
    yield _HEAD
    yield f"| vLLM | {' | '.join(f'`{fix}`' for fix in fixes)} | `check` |"
    yield "|---" * (len(fixes) + 2) + "|"
    for release, result in results.items():
        version = result["verify"].get("versions", {}).get("vllm", release)
        name = version if version == release else f"{version} ({release})"
        check = result["preflight"]
        counts = [
            check.get(key) for key in ("compared", "aligned", "architectures", "whole_models")
        ]
        compared = ", ".join(map(str, (*counts, len(check.get("disagreements", [])))))
        yield f"| {name} | {' | '.join(_cell(result, fix) for fix in fixes)} | {compared} |"
    yield "\n### Against upstream's own fixes\n"
    yield "The same inputs, in the cases that the plugin mends and the later release passes.\n"
    yield "| Ours | Upstream | Compared | Equal byte for byte |\n|---|---|---|---|"
    for what, equal, total in agreements(results):
        yield f"| {what} | {equal} of {total} |"


def main(target: str, *files: str) -> int:
    if missing := [Path(file).stem for file in files if not Path(file).exists()]:
        print(f"No result for {', '.join(missing)}, so {target} stays as it is.")
        return 3
    results = {Path(file).stem: json.loads(Path(file).read_text()) for file in files}
    rewrite_section(Path(target), page(results))
    found = list(problems(results))
    print(*found, f"Wrote {target}: {len(found)} problems.", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
