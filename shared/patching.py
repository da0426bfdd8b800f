"""Puts a fix's wrappers on vLLM as its modules are imported, or none of them."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import wrapt

from moepad.shared.fix import Function, Patch
from moepad.shared.signatures import wrapped


def module_exists(name: str) -> bool:
    """Looks for the file. `find_spec` would import every package on the way to it."""
    if name in sys.modules:
        return True
    top, *middle, _ = name.split(".")
    spec = find_spec(top)
    roots = (spec and spec.submodule_search_locations) or ()
    return PathFinder.find_spec(name, [os.path.join(root, *middle) for root in roots]) is not None


def rebind(name: str, old: Function, new: Function) -> None:
    """Replace a function in its module, and in those that have imported it by name."""
    for module_name in [each for each in list(sys.modules) if each.startswith("vllm.")]:
        namespace = getattr(sys.modules.get(module_name), "__dict__", {})
        if namespace.get(name) is old:
            namespace[name] = new


_users: dict[Patch, list["Hooks"]] = {}
"""Fixes may share a patch. It is applied once, and works until the last of them gives up."""


class Hooks:
    """Patches that act together. If one target is not as expected, `give_up` is told why."""

    def __init__(self, patches: Sequence[Patch], give_up: Callable[[str], None]) -> None:
        self._patches, self._give_up = patches, give_up
        self.abandoned = False

    def start(self) -> None:
        for patch in self._patches:
            if module_exists(patch.module):
                hook = functools.partial(self._apply, patch)
                wrapt.register_post_import_hook(hook, patch.module)
            elif not patch.optional:
                self._abandon(f"this vLLM has no module {patch.module}")

    def _abandon(self, problem: str) -> None:
        if not self.abandoned:
            self.abandoned = True
            self._give_up(problem)

    def _apply(self, patch: Patch, module: ModuleType) -> None:
        class_name, _, name = patch.name.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        original = inspect.getattr_static(owner, name, None) if owner else None
        descriptor = type(original) if isinstance(original, staticmethod | property) else None
        if descriptor:
            original = getattr(original, "fget" if descriptor is property else "__func__")
        if not inspect.isfunction(original) or getattr(original, "__isabstractmethod__", False):
            if not patch.optional:
                self._abandon(f"{patch.module} has no {patch.name}")
            return
        has = inspect.signature(original).parameters
        if lacking := ", ".join(each for each in patch.reads if each not in has):
            self._abandon(f"{patch.name} has no parameter {lacking}")
        if self.abandoned or patch.wrap is None:
            return
        users = _users.setdefault(patch, [])
        users.append(self)
        if len(users) > 1:
            return
        wrapper = wrapped(original, patch.reads, patch.wrap)

        # Modules load one by one, so a later target may yet turn out to be unrecognised.
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            abandoned = all(user.abandoned for user in users)
            return (original if abandoned else wrapper)(*args, **kwargs)

        if class_name:
            setattr(owner, name, descriptor(patched) if descriptor else patched)
        else:
            rebind(name, original, patched)
