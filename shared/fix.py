"""What a fix is."""

from collections.abc import Callable
from typing import Any, NamedTuple

from moepad.shared.signs import Sign

Function = Callable[..., Any]


class Patch(NamedTuple):
    """One function or method of vLLM that a fix depends on."""

    module: str
    name: str
    """`function`, `Class.method`, or a property that can only be read."""
    wrap: Callable[[Function], Function] | None = None
    """Takes the original and returns its wrapper. None: the target only has to be there."""
    parameters: tuple[str, ...] = ()
    """The names that the target's signature must begin with."""
    optional: bool = False
    """Some releases lack the target, and with it the behaviour that the patch is for."""


class Fix(NamedTuple):
    id: str
    symptom: str
    upstream: str
    retirement: str
    patches: tuple[Patch, ...]
    signs: tuple[Sign, ...] = ()
    """Empty for a fault that logs nothing."""
