"""Holds `shared/tilings.py` to a search, on the benchmark's block-FP8 layers on this GPU.

A cell is the two GEMMs' time under those rules, over that under vLLM's tiles, then over that under
the best pair that was tried.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from moepad.harness.lanes import Lane, find_lane
from moepad.harness.oracle import weights
from moepad.harness.process.groups import Group
from moepad.load_fix.reshard.tiles import as_config
from moepad.matrix.job import Job
from moepad.matrix.worker.observe import started
from moepad.shared.errors import CommandError, Exit
from moepad.shared.tilings import Tiling, tilings
from tools.bench import cold, routing
from tools.bench.align_shards import SKEWS, FullestRank
from tools.bench.layouts import LAYOUTS, TOKENS, TimedLayer
from tools.bench.sharing import alone, wait_for_all
from tools.own_ranks import host_for

TUNED = [layout for layout in LAYOUTS if layout.quant == "fp8-block" and not layout.marlin]
DRAWS = 4
_CUDA = [torch.profiler.ProfilerActivity.CUDA]
Times = dict[Tiling | None, tuple[float, float]]
"""Of each GEMM. None stands for vLLM's own tiling."""


def candidates(tokens: int) -> Iterator[Tiling | None]:
    yield None
    if tokens <= 1024:
        few = ((32, 8), (64, 2), (64, 3), (64, 5), (64, 8), (128, 2), (128, 3), (128, 5), (256, 2))
        yield from (Tiling(16, *each) for each in few)
    if tokens >= 256:
        yield from (Tiling(32, 64, 3), Tiling(32, 128, 3), Tiling(64, 128, 3), Tiling(64, 128, 4))


def search(rank: int, folder: Path, lane: Lane) -> tuple[int, list[tuple[str, int, Times]]]:
    from vllm.model_executor.layers.fused_moe import override_config

    case, own = TUNED[rank].variants()["fast"], folder / str(rank)
    os.environ["VLLM_TUNED_CONFIG_FOLDER"] = str(own)  # so that `fast` sets only the width
    with started(Job(case, lane, in_turn=True), 0, own) as (_, device):
        layer, graphs = FullestRank(case, own / "layer", device), cold.ColdGraphs(device)
        states = {n: weights.inputs(case.experts, n, 0, 0)[0].to(device) for n in TOKENS}
        draws = {
            (words, n): routing.logits(DRAWS, n, case.experts.count, skew).to(states[n])
            for words, skew in SKEWS.items()
            for n in TOKENS
        }
        calls = [(key, tiling) for key in draws for tiling in candidates(key[1])]

        def run_all(count: int) -> None:
            for key, tiling in calls:
                with override_config(tiling and as_config(tiling, 128)):
                    for logits in draws[key][:count]:
                        graphs.evict()
                        layer(states[key[1]], logits)
            torch.cuda.synchronize()

        run_all(1)
        wait_for_all(rank, folder, len(TUNED))
        with alone(folder / "gpu"), torch.profiler.profile(activities=_CUDA) as profiler:
            run_all(DRAWS)
    gemms = [event for event in profiler.events() if event.name == "fused_moe_kernel"]
    gemms.sort(key=lambda event: event.time_range.start)
    means = torch.tensor([event.device_time for event in gemms]).view(-1, DRAWS, 2).mean(1)
    found: dict[tuple[str, int], Times] = {key: {} for key in draws}
    for (key, tiling), (first, second) in zip(calls, means.tolist(), strict=True):
        found[key][tiling] = first, second
    return layer.facts["widths"], [(*key, times) for key, times in found.items()]


def cell(layout: TimedLayer, width: int, tokens: int, times: Times) -> str:
    spec, block = layout.case.experts, 64 if width % 128 else 128
    first, second = tilings(block, spec.count, width, tokens * spec.top_k) or (None, None)
    ours = times[first][0] + times[second][1]
    pairs = ((a, b) for a in times for b in times if (a and a.rows) == (b and b.rows))
    best = min(times[a][0] + times[b][1] for a, b in pairs)
    return f"{ours / sum(times[None]):.2f}/{ours / best:.2f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, metavar="FILE", help="write every time there")
    save: Path | None = parser.parse_args().save
    try:
        lane = find_lane("native")
    except CommandError as error:
        print(f"tune_triton: {error}", file=sys.stderr)
        return error.exit_code
    with host_for(lane) as host:
        results = host.run(Group("tools.bench.tune_triton:search", (lane,), len(TUNED), {}, 1800))
    if failed := next((result for result in results if result.error), None):
        print(f"tune_triton: {failed.error}\n{failed.log[-3000:]}", file=sys.stderr)
        return Exit.UNDETERMINED
    saved: list[Any] = []
    print(f"{'Tokens':40}", *(f"{tokens:<9}" for tokens in TOKENS))
    for result in sorted(results, key=lambda result: result.rank):
        layout, (width, found) = TUNED[result.rank], result.value
        saved += ([*layout[:2], width, *key, list(times.items())] for *key, times in found)
        for prefix in SKEWS:
            cells = (cell(layout, width, n, times) for own, n, times in found if own == prefix)
            title = f"{layout.model}, {width} columns, {prefix.strip('_') or 'skewed'}"
            print(f"{title:40}", *cells)
    if save:
        save.write_text(json.dumps(saved))
    return Exit.FINE


if __name__ == "__main__":
    sys.exit(main())
