"""Records which stand-ins a process has used, so that every result can name them."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from moepad.harness.results import UNKNOWN_VLLM
from moepad.harness.spec import Case
from moepad.shared.fix import Function
from moepad.shared.fix_log import RefusedError
from moepad.shared.patching import rebind
from moepad.shared.text import one_line

used: set[str] = set()
calls: set[tuple[str, int, tuple[str, ...]]] = set()
"""Name, positional count and keywords of each call, for tests to bind to the real signatures."""
_missing: dict[str, Callable[[Case], bool]] = {}
"""Why each stand-in could not be installed, and which cases may need it."""


@contextmanager
def installing(label: str, needed: Callable[[Case], bool] = lambda _: True) -> Iterator[None]:
    """A stand-in that does not fit this vLLM is left out. A case may well run without it."""
    try:
        yield
    except Exception as error:
        _missing[f"{label} cannot be stood in for ({one_line(str(error))[:200]})"] = needed


def blame(case: Case, error: Exception) -> str:
    """Words for a case's error that comes of our not knowing this vLLM. Empty for any other."""
    if isinstance(error, RefusedError):
        return ""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_ours = (
        frames[-1].f_globals.get("__name__", "").startswith(("moepad.matrix", "moepad.harness"))
    )
    causes = [words for words, needed in _missing.items() if needed(case)]
    if is_ours and isinstance(error, ImportError | AttributeError):
        causes.insert(0, one_line(str(error))[:200])
    return f"{UNKNOWN_VLLM}: {causes[0]}" if causes else ""


def stand_in(label: str) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            used.add(label)
            calls.add((function.__name__, len(args), tuple(kwargs)))
            return function(*args, **kwargs)

        return recorded

    return decorate


def held_to(real: Function | None, replacement: Function) -> Function:
    """`replacement`, refusing any call that `real` would not take."""
    if real is None:
        return replacement
    signature = inspect.signature(real)

    @functools.wraps(real)
    def checked(*args: Any, **kwargs: Any) -> Any:
        signature.bind(*args, **kwargs)
        return replacement(*args, **kwargs)

    return checked


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def provide(name: str, **members: Any) -> ModuleType:
    """Make `import name` give a module of these members, whatever is installed."""
    module = sys.modules[name] = ModuleType(name)
    module.__spec__, module.__path__ = ModuleSpec(name, None, is_package=True), []
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules.get(parent) or provide(parent), child, module)
    return module


def replace_everywhere(old: Function, new: Function) -> None:
    rebind(old.__name__, old, new)
