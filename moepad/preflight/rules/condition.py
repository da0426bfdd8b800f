"""A test of a deployment that can also say what it tests, for the docs."""

from collections.abc import Callable
from typing import NamedTuple

from moepad.preflight.rules.deployment import Deployment


class Condition(NamedTuple):
    words: str
    holds: Callable[[Deployment], bool]


ALWAYS = Condition("", lambda _: True)
GATED = Condition("gated", lambda d: d.model.gated)
UNGATED = Condition("ungated", lambda d: not d.model.gated)
