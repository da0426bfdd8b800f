"""The host memory of the matrix's cases at the size that the hardware lanes run them. Needs a GPU.

On any other card the kernels are stood in, and all the ranks share the one GPU.
"""

import argparse
import contextlib
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

from moepad.harness.lanes import Lane, find_lane
from moepad.harness.process.host import Host, group_members
from moepad.harness.results import FAILED, CaseResult
from moepad.harness.spec import Case
from moepad.matrix import cases, runner
from moepad.shared.text import one_line

LIMIT = 8e9


def _bytes(process: Path) -> int:
    """Shared pages count once. Those of mapped files do not: the kernel can drop them."""
    with contextlib.suppress(OSError):
        rows = (line.split() for line in (process / "smaps_rollup").read_text().splitlines())
        sizes = {row[0]: int(row[1]) * 1024 for row in rows if row[-1] == "kB"}
        return sizes.get("Pss:", 0) - sizes.get("Pss_File:", 0)
    return 0


def measure(lane: Lane, case: Case, repeat: int) -> tuple[CaseResult, int]:
    with Host(lane) as host, ThreadPoolExecutor(1) as pool:
        running, peak = pool.submit(runner.run_case, host, case, repeat), 0
        while not wait([running], 0.2).done:
            processes = (*group_members(host.process_group), Path(f"/proc/{os.getpid()}"))
            peak = max(peak, sum(map(_bytes, processes)))
        return running.result(), peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE|FIX")
    parser.add_argument("--repeat", type=int, default=20, help="runs of each NaN case")
    args = parser.parse_args()
    lane, fine = find_lane(), True
    if lane.name not in ("b200", "mi355x"):
        lane = replace(find_lane("gpu"), full_size=True)
    for case in cases.select(args.names):
        start, own = time.monotonic(), lane
        if lane.full_size and lane.skip(case):  # no stand-in, but this card has the kernel itself
            case, own = lane.sized(case), replace(lane, name="native", full_size=False)
        result, peak = measure(own, case, args.repeat)
        seconds = time.monotonic() - start
        print(f"{case.id:<28}{result.verdict:<16}{peak / 1e9:5.1f} GB {seconds:5.0f} s", flush=True)
        if result.verdict == FAILED:
            print(f"    {one_line(result.reason)[:300]}", flush=True)
        fine = fine and result.verdict != FAILED and 0 < peak < LIMIT
    return int(not fine)


if __name__ == "__main__":
    sys.exit(main())
