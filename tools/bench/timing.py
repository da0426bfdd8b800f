"""Paired timing."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

_SAMPLE_SECONDS = 0.004


def seconds(call: Callable[[], Any], device: torch.device, calls: int = 1) -> float:
    """The time of one call, with the device drained before and after."""
    wait: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    wait()
    return (time.perf_counter() - start) / calls


def paired(
    ours: Callable[[], Any], theirs: Callable[[], Any], device: torch.device, pairs: int
) -> dict[str, Any]:
    """Alternates the two, in both orders, so that drift falls on both alike."""
    slowest = max(min(seconds(call, device) for _ in range(3)) for call in (ours, theirs))
    calls = max(1, int(_SAMPLE_SECONDS / slowest))
    samples = []
    gc.disable()
    for pair in range(pairs):
        order = (ours, theirs) if pair % 2 else (theirs, ours)
        times = {call: seconds(call, device, calls) for call in order}
        samples.append((times[ours], times[theirs]))
    gc.enable()
    return summary(samples)


def summary(samples: list[tuple[float, float]]) -> dict[str, Any]:
    return {
        "ours_us": statistics.median(a for a, _ in samples) * 1e6,
        "theirs_us": statistics.median(b for _, b in samples) * 1e6,
        "ratio_quartiles": statistics.quantiles([a / b for a, b in samples], n=4),
    }
