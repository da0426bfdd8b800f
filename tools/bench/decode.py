"""One layer's slowest rank while it decodes: `fast` with its decode kernel, beside TP and EP."""

import time
from pathlib import Path
from typing import Any

from moepad.harness.lanes import Lane
from moepad.harness.oracle import weights
from tools.bench import cold
from tools.bench.align_shards import FullestRank, TimedBatch, on_a_device
from tools.bench.layouts import DECODE, TimedLayer
from tools.bench.sharing import alone, wait_for_all

_VARIANTS = ("ep", "ep-triton", "default", "fast")


def time_decoding(rank: int, folder: Path, layouts: list[TimedLayer], lane: Lane) -> dict[str, Any]:
    layout, own = layouts[rank], folder / str(rank)
    with on_a_device(layout, lane, own) as device:
        cases = {name: case for name, case in layout.variants().items() if name in _VARIANTS}
        ranks = {name: FullestRank(case, own / name, device) for name, case in cases.items()}
        for tokens in reversed(DECODE):  # which compiles, and grows vLLM's workspace
            inputs = [each.to(device) for each in weights.inputs(layout.case.experts, tokens, 0, 0)]
            for each in ranks.values():
                each(*inputs)
        ranks["fast"].choose_decode_kernel(own / "while others compile")
        wait_for_all(rank, folder, len(layouts))
        with alone(folder / "gpu"):
            start = time.perf_counter()
            ranks["fast"].choose_decode_kernel(own / "undisturbed")
            seconds, graphs, times = time.perf_counter() - start, cold.ColdGraphs(device), {}
            for tokens in DECODE:
                batch = TimedBatch(ranks, graphs, tokens, tune=False)
                slowest = batch.slowest(batch.draws[""])
                times[str(tokens)] = {name: round(us, 1) for name, us in slowest.items()}
    return {
        "model": layout.model,
        "layer": list(layout.layer),
        "backends": {name: each.facts["backends"] for name, each in ranks.items()},
        "marlin": layout.marlin,
        "us": times,
        "choosing_seconds": round(seconds, 1),
    }
