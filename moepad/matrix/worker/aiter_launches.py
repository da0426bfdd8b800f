"""Which kernels AITER really launches, whatever its tuned table was meant to choose."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

_HOOK = "kernel_bench_callable"


def _name(launch: Any) -> str:
    """A launch is a `functools.partial`. CK's and CK-Tile's have only their function's name."""
    keywords = getattr(launch, "keywords", {})
    named = (keywords.get(key) for key in ("kernelName", "kernelName1", "kernelName2"))
    function = getattr(launch, "func", launch)
    return str(next(filter(None, named), getattr(function, "__name__", "unnamed")))


@contextmanager
def aiter_launches() -> Iterator[list[str]]:
    """The list is filled as the block ends. It stays empty on an AITER without the hook."""
    module = vars(import_module("aiter.fused_moe"))
    names: list[str] = []
    launches: list[tuple[str, Any]] = []
    before, module[_HOOK] = module.get(_HOOK), launches
    try:
        yield names
        names += [_name(launch) for _, launch in launches]
    finally:
        module[_HOOK] = before
        launches.clear()  # they hold AITER's scratch, which must be free for the next poisoning
