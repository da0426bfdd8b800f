"""`moepad status`."""

import argparse
import os
import textwrap
from collections import Counter
from typing import Any

from moepad.audit.status import Status, status
from moepad.cli import output
from moepad.matrix import live
from moepad.matrix.formats import printable
from moepad.matrix.results import SCHEMA
from moepad.shared.errors import Exit

_HEADLINES = {
    Exit.FINE: "Protected.",
    Exit.PROBLEM: "NOT protected.",
    Exit.UNDETERMINED: "Cannot tell whether this is protected.",
}


def _print_install(found: Status) -> None:
    print(output.versions_line(found.versions), end="\n\n")
    for fix in found.fixes:
        detail = textwrap.shorten(printable(fix.detail), 400)
        print(output.wrapped(detail, f"{fix.id:<24}{fix.state:<16}{fix.evidence:<10}", 50))
        if fix.cure:
            print(output.wrapped(fix.cure, " " * 10, 10))
    caveat = "No real kernel ran. `moepad prove MODEL` measures your model on this GPU."
    print("", *found.notes, caveat, _HEADLINES[found.exit_code], sep="\n")


def _print_workers(workers: list[dict[str, Any]]) -> None:
    for worker in workers:
        print(f"Worker {worker['rank']}")
        for fix in worker["fixes"]:
            layers = fix["layers"]
            done = f"took effect on {layers} layers" if layers else "no layer needed it"
            text = done if fix["hook"] == "installed" else f"{fix['hook']} {fix['problem']}"
            print(printable(f"  {fix['id']:<24}{text}"))
        findings = Counter(found.partition(":")[0] for found in worker["zero_fill"].values())
        tally = ", ".join(f"{n} {finding}" for finding, n in findings.items())
        print(f"  {'zero-fill check':<24}{tally or 'no layer checked'}")
        for layer, found in worker["zero_fill"].items():
            if found.startswith("dirty"):
                print(printable(f"    {layer}: {found}"))
    total = workers[0]["workers"] if workers else "its"
    print(
        f"\n{len(workers)} of {total} workers answered.", _HEADLINES[live.live_exit_code(workers)]
    )


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="moepad status",
        description="Exercises the installed vLLM, with no GPU, to see what it needs and has.",
    )
    parser.add_argument("--url", help="ask this running server's workers instead")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(argv)
    if args.url is not None:
        workers = live.worker_statuses(live.over_http(args.url, os.environ.get("VLLM_API_KEY")))
        if args.json:
            output.print_json({"schema": SCHEMA, "workers": workers})
        else:
            _print_workers(workers)
        return live.live_exit_code(workers)
    output.clean_up_on_sigterm()
    found = status()
    if args.json:
        output.print_json(found.as_json())
    else:
        _print_install(found)
    return found.exit_code
