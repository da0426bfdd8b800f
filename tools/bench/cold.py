"""Times a call in a CUDA graph, with nothing of its weights in the L2 cache."""

from collections.abc import Callable, Sequence

import torch

_SPIN_CYCLES = 120_000
"""For each replay, while the host queues them all: about 60 µs."""


class ColdGraphs:
    """Each graph first reads a buffer twice the size of the cache."""

    def __init__(self, device: torch.device) -> None:
        words = torch.cuda.get_device_properties(device).L2_cache_size // 2
        self._buffer = torch.ones(words, dtype=torch.float32, device=device)
        self._pool = torch.cuda.graph_pool_handle()

    def evict(self) -> None:
        self._buffer.sum()

    def capture(self, call: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool):
            self.evict()
            call()
        return graph


def microseconds(
    graph: torch.cuda.CUDAGraph, target: torch.Tensor, values: Sequence[torch.Tensor]
) -> torch.Tensor:
    """The time of one replay for each of `values`, which is copied to `target` before it."""
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in values]
    graph.replay()
    torch.cuda._sleep(_SPIN_CYCLES * len(values))
    for value, (start, end) in zip(values, pairs, strict=True):
        target.copy_(value)
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return torch.tensor([start.elapsed_time(end) * 1e3 for start, end in pairs], device="cpu")


def bytes_per_microsecond(device: torch.device) -> float:
    """The best of five copies of 1 GiB, counting what they read and what they write."""
    source = torch.randn(2**28, dtype=torch.float32, device=device)
    target, times = torch.empty_like(source), []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        target.copy_(source)
        start.record()
        target.copy_(source)
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)) * 1e3)
    return 2 * source.nbytes / min(times)
