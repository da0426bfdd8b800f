"""Records which stand-ins a process has used, so that every result can name them."""

import functools
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from moepad.shared.fix import Function
from moepad.shared.patching import rebind

used: set[str] = set()
calls: set[tuple[str, int, tuple[str, ...]]] = set()
"""Name, positional count and keywords of each call, for tests to bind to the real signatures."""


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
