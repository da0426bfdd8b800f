"""Runs `moepad prove`'s measurement over a grid of layouts on this GPU.

Results are kept as they come, so a run that is stopped goes on where it was.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path

from moepad.cli import arguments
from moepad.harness.lanes import find_lane
from moepad.harness.process.host import STOCK, Host
from moepad.preflight.inputs.command import read_command
from moepad.prove.request import ProofRequest, make_request
from moepad.prove.results import UNKNOWN, Measurement, Side
from moepad.prove.run import measure_all
from moepad.shared.errors import CommandError, Exit
from tools import ROOT, STORED
from tools.hunt import judge
from tools.hunt.grid import HuntLayout, grid
from tools.own_ranks import host_for

_writing = threading.Lock()


def request_for(point: HuntLayout) -> ProofRequest:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "config.json")).write_text(json.dumps(point.config))
        request = make_request(read_command(file, point.flags, {}))
    return replace(request, routed=point.layer == "experts")


def _hunt(host: Host, points: list[HuntLayout], side: str, args: argparse.Namespace) -> None:
    """One worker's share."""

    def record(number: int, found: Side) -> None:
        if not found.done:
            return
        problem = found.contents.problem if found.contents else ""
        layer = found.layers[0] if found.layers else Measurement(UNKNOWN, problem)
        facts = {"device": host.lane.device, "vllm": args.vllm}
        with _writing, open(args.results, "a") as file:
            print(
                json.dumps({"id": points[number].id, "side": side, **facts, **asdict(layer)}),
                file=file,
            )
            print(points[number].id, side, layer.kind, file=sys.stderr)

    requests = [request_for(point) for point in points]
    env = (points[0].env if points else {}) | (STOCK if side == "stock" else {})
    measure_all(host, requests, env, args.timeout, record, "tools.hunt.worker:work")


def _measure(host: Host, points: list[HuntLayout], args: argparse.Namespace) -> None:
    """Marlin may be compiled on first use, so one process goes ahead of the others for each
    kernel."""
    done = judge.read(args.results)
    left = (point for point in points if len(done.get(point.id, ())) < 2)
    runs: dict[object, list[list[HuntLayout]]] = {}
    for _, run in groupby(left, lambda p: (p.format, p.backend, p.layer, p.fast)):
        own = list(run)
        runs.setdefault(own[0].kernel, []).append(own)

    def side(name: str, own: list[HuntLayout]) -> None:
        _hunt(host, [point for point in own if name not in done.get(point.id, {})], name, args)

    with ThreadPoolExecutor(args.workers) as pool:
        ahead = {
            pool.submit(side, "plugin", first): (first, rest) for first, *rest in runs.values()
        }
        later = []
        for future in as_completed(ahead):
            first, rest = ahead[future]
            work = [
                ("stock", first),
                *((name, own) for name in ("plugin", "stock") for own in rest),
            ]
            later += [future, *(pool.submit(side, *each) for each in work)]
    for future in later:
        future.result()


def main() -> int:
    parser = argparse.ArgumentParser(prog="make hunt", description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        type=re.compile,
        default="",
        metavar="REGEX",
        help="only the layouts with such an id",
    )
    add("--workers", type=arguments.count, default=min(len(os.sched_getaffinity(0)), 16))
    add("--timeout", type=arguments.seconds, default=600, metavar="S", help="for each layout")
    add("--results", type=Path, default=ROOT / "reports/hunt.jsonl", metavar="FILE")
    add("--table", action="store_true", help="measure nothing; judge the results that are there")
    args = parser.parse_args()
    points = [point for point in grid() if args.only.search(point.id)]
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    if not args.table:
        try:
            lane = find_lane("native")
        except CommandError as error:
            print(f"hunt: {error}", file=sys.stderr)
            return error.exit_code
        with host_for(lane) as host:
            args.vllm = host.versions()["vllm"]
            _measure(host, points, args)
    results = judge.read(args.results)
    problems = list(judge.problems(points, results))
    print(*problems, f"{len(points)} layouts, {len(problems)} problems.", sep="\n")
    if not args.only.pattern and all(len(results.get(point.id, ())) == 2 for point in points):
        judge.keep(points, results, STORED / "hunt.jsonl")
    return Exit.PROBLEM if problems else Exit.FINE


if __name__ == "__main__":
    sys.exit(main())
