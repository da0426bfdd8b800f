"""An allocator that never hands out zeros by luck."""

from contextlib import AbstractContextManager
from typing import Any


def dirty_allocator() -> AbstractContextManager[Any]:
    """In this thread, `torch.empty` and its kin return 0xFF bytes. Custom ops are not reached."""
    from torch.overrides import TorchFunctionMode

    class DirtyAllocator(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            if "empty" in getattr(func, "__name__", "") and not result.is_meta:
                result.untyped_storage().fill_(0xFF)
            return result

    return DirtyAllocator()
