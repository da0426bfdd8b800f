"""`moepad status`."""

import os
import textwrap
from typing import Any

from moepad.audit import servers
from moepad.audit.protection import ServerStatus
from moepad.audit.status import Status, status
from moepad.cli import arguments, output
from moepad.harness.results import SCHEMA
from moepad.shared import gauges
from moepad.shared.errors import Exit, worst
from moepad.shared.text import one_line, printable

_HEADLINES = {
    Exit.FINE: "Protected.",
    Exit.PROBLEM: "NOT protected.",
    Exit.UNDETERMINED: "Cannot tell whether this is protected.",
}


def _print_install(found: Status) -> None:
    print(output.answer(_HEADLINES[found.exit_code], found.exit_code, ""))
    print(output.versions_line(found.versions), end="\n\n")
    for fix in found.fixes:
        detail = textwrap.shorten(printable(fix.detail), 400)
        print(output.wrapped(detail, f"{fix.id:<24}{fix.state:<16}{fix.evidence:<10}", 50))
        if fix.cure:
            print(output.wrapped(fix.cure, " " * 10, 10))
    caveat = "No real kernel ran. `moepad prove MODEL` measures your model on this GPU."
    print("", *found.notes, caveat, sep="\n")


def _print_workers(workers: list[dict[str, Any]]) -> None:
    for worker in workers:
        print(f"Worker {worker['rank']}")
        for fix in worker["fixes"]:
            layers = fix["layers"]
            done = f"took effect on {layers} layers" if layers else "has acted on no layer"
            text = done if fix["hook"] == "installed" else f"{fix['hook']} {fix['problem']}"
            print(f"  {one_line(fix['id']):<24}{one_line(text)}")
        counts = gauges.readings(worker)
        tally = ", ".join(f"{counts[name]} {name}" for name in gauges.READINGS if counts[name])
        print(f"  {'zero-fill check':<24}{tally or 'no layer checked'}")
        for layer, found in worker["zero_fill"].items():
            if found.startswith("dirty"):
                print("   ", one_line(f"{layer}: {found}"))
        guard = worker["guard"]
        verdict = " ".join((guard["verdict"], *guard["findings"]))
        if guard["proof"] != "not-run":
            verdict += f"; prove: {guard['proof']}"
        print(f"  {'guard':<24}{one_line(verdict)}")
        print(f"  {'padding':<24}{worker['padding_bytes'] / 2**30:.2f} GiB")
    total = workers[0]["workers"] if workers else "its"
    print(f"{len(workers)} of {total} workers answered.")


def _report_servers(found: list[ServerStatus], as_json: bool) -> Exit:
    code = worst(server.exit_code for server in found)
    if as_json:
        rows = [
            {"name": x.name, "protected": not x.objections, "reasons": list(x.objections)}
            for x in found
        ]
        answer = {"protected": code is Exit.FINE, "servers": rows}
        output.print_json({"schema": SCHEMA, **answer, "workers": servers.workers_of(found)})
        return code
    print(output.answer(_HEADLINES[code], code, ""))
    for server in found:
        for words in server.objections:
            print(output.wrapped(one_line(f"{server.name or 'The server'}: {words}.")))
    for server in found:
        print(f"\nServer {one_line(server.name)}" if server.name else "")
        _print_workers(server.workers)
    return code


def main(argv: list[str]) -> int:
    parser = arguments.Parser(
        prog="moepad status",
        description="Exercises the installed vLLM, with no GPU, to see what it needs and has.",
    )
    parser.add_argument("--url", help="ask this running server's workers instead")
    parser.add_argument(
        "--timeout",
        type=arguments.seconds,
        default=servers.SECONDS,
        metavar="S",
        help="for the whole of --url",
    )
    parser.add_argument("--json", action="store_true")
    args = parser.parse_all(argv)
    if args.url is not None:
        asked = servers.ask_servers(args.url, os.environ.get("VLLM_API_KEY"), args.timeout)
        return _report_servers(asked, args.json)
    output.clean_up_on_sigterm()
    found = status(output.case_progress)
    if args.json:
        output.print_json(found.as_json())
    else:
        _print_install(found)
    return found.exit_code
