"""Makes uninitialised memory read as 0xFF, which is NaN in FP8, E8M0, BF16 and FP32."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_MIB = 2**20


def poison_gpu_allocator(device: torch.device) -> None:
    """Fill every free block of the caching allocator, and some new ones of each pool."""
    stream = torch.cuda.current_stream(device).cuda_stream
    free = [
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == device.index and segment["stream"] == stream
        for block in segment["blocks"]
        if block["state"] == "inactive"
    ]
    # A request above 1 MiB never comes from the small pool, so those blocks go in two parts.
    sizes = [
        part
        for size in free
        for part in ((_MIB, size - _MIB) if _MIB < size <= 2 * _MIB else (size,))
    ]
    if max(free, default=0) < 256 * _MIB:
        sizes.append(256 * _MIB)
    if sum(size for size in sizes if size <= _MIB) < 16 * _MIB:
        sizes += [_MIB] * 16
    held = [
        torch.full((size,), 0xFF, dtype=torch.uint8, device=device)
        for size in sorted(sizes, reverse=True)
    ]
    del held


@contextmanager
def poisoned(device: torch.device) -> Iterator[None]:
    if device.type != "cpu":
        poison_gpu_allocator(device)
        yield
        return
    # In this mode torch itself fills whatever `empty` returns, inside custom ops too.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False, warn_only=False)
