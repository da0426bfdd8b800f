"""Times each of Triton's two block-FP8 GEMMs under many tilings, on the benchmark's layers."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from moepad.bench import cold, routing
from moepad.bench.align_shards import FullestRank, alone, wait_for_all
from moepad.bench.layouts import TOKENS
from moepad.matrix.job import Job
from moepad.matrix.lanes import Lane
from moepad.matrix.oracle import weights
from moepad.matrix.spec import Case
from moepad.matrix.worker.observe import started

DRAWS = 3
# Rows, columns, warps and stages.
_FEW_ROWS = (
    *((16, 32, 2, 4), (16, 32, 4, 8), (16, 64, 4, 2), (16, 64, 4, 3), (16, 64, 4, 5)),
    *((16, 64, 4, 8), (16, 128, 4, 2), (16, 128, 4, 3), (16, 128, 4, 5), (16, 128, 8, 4)),
    *((16, 256, 4, 2), (16, 256, 8, 3)),
)
_SOME_ROWS = ((32, 64, 4, 3), (32, 128, 4, 2), (32, 128, 4, 3), (32, 256, 8, 3))
_MANY_ROWS = ((64, 64, 4, 3), (64, 128, 4, 2), (64, 128, 4, 3), (64, 128, 4, 4), (128, 128, 8, 3))


def tilings(tokens: int) -> Iterator[tuple[int, ...] | None]:
    yield None
    yield from _FEW_ROWS * (tokens <= 1024)
    yield from _SOME_ROWS * (tokens >= 64)
    yield from _MANY_ROWS * (tokens >= 256)


def _config(tiling: tuple[int, ...] | None) -> Any:
    keys = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "num_warps", "num_stages")
    return tiling and dict(zip(keys, tiling, strict=True), BLOCK_SIZE_K=128, GROUP_SIZE_M=1)


def tune(rank: int, folder: Path, case: Case, lane: Lane, count: int) -> Any:
    from vllm.model_executor.layers.fused_moe import override_config

    with started(Job(case, lane, in_turn=True), 0, folder / str(rank)) as (_, device):
        layer, graphs = FullestRank(case, folder / str(rank) / "x", device), cold.ColdGraphs(device)
        calls = []
        for tokens in TOKENS:
            states, logits = (x.to(device) for x in weights.inputs(case.experts, tokens, 0, 0))
            draws = routing.logits(DRAWS, *logits.shape, routing.SKEW).to(logits)
            for tiling in tilings(tokens):
                with suppress(Exception), override_config(_config(tiling)):
                    layer(states, logits)
                    calls.append((tokens, tiling, states, draws))
        cuda = [torch.profiler.ProfilerActivity.CUDA]
        with torch.profiler.profile(activities=cuda):
            pass
        torch.cuda.empty_cache()
        wait_for_all(rank, folder, count)
        profiler = torch.profiler.profile(activities=cuda)
        with alone(folder / "gpu"):
            profiler.start()
            for _, tiling, states, draws in calls:
                with override_config(_config(tiling)):
                    for logits in draws:
                        graphs.evict()
                        layer(states, logits)
            torch.cuda.synchronize()
        profiler.stop()
        events = [e for e in profiler.events() if e.name == "fused_moe_kernel"]
        events.sort(key=lambda e: e.time_range.start)
        us = torch.tensor([e.device_time for e in events]).view(-1, DRAWS, 2).mean(1).tolist()
        return layer.facts, [(*c[:2], *own) for c, own in zip(calls, us, strict=True)]
