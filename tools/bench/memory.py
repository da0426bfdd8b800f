"""Counts what a call allocates and copies, at torch's dispatcher."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_COPIES = ("copy_", "clone", "_to_copy", "cat")


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if torch.is_tensor(leaf)]


class MemoryCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts = {"allocations": 0, "bytes_copied": 0, "peak_bytes": 0}
        self._live = 0

    def _release(self, size: int) -> None:
        self._live -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {storage.data_ptr() for storage in _storages((args, kwargs))}
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _COPIES:
            self.counts["bytes_copied"] += result.nbytes
        for storage in _storages(result):
            if storage.nbytes() and storage.data_ptr() not in given:
                self.counts["allocations"] += 1
                self._live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.counts["peak_bytes"] = max(self.counts["peak_bytes"], self._live)
        return result
