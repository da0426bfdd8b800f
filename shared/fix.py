"""What a fix is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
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
    reads: tuple[str, ...] = ()
    """The parameters that the wrapper reads. It sees the target as if those came first, in this
    order, and must pass on whatever else it gets."""
    optional: bool = False
    """Some releases lack the target, and with it the behaviour that the patch is for."""


@dataclass
class ModelBuild:
    """One whole model that vLLM builds: an engine's own, or its draft."""

    config: Any
    """The VllmConfig."""
    model_config: Any
    model: Any = None
    layers: list[Any] = field(default_factory=list)
    """Its routed experts, one layer of each kind."""
    error: Exception | None = None
    """Why there is no model, once vLLM has failed to build it."""


class Stage(IntEnum):
    """When a step runs. Within a stage, steps keep the order in which they were installed."""

    BEFORE = 1
    FAILED = 2
    """In place of the later stages, if the model was not built or one of them refused it."""
    MEND = 3
    CHECK = 4
    JUDGE = 5


class Step(NamedTuple):
    """Something that a fix or the guard does for every build."""

    stage: Stage
    run: Callable[[ModelBuild], None]


class Fault(NamedTuple):
    """What stock vLLM gets wrong in a built model."""

    detail: str
    cure: str = ""
    """What works without the fix."""
    finding: str = ""
    """Its id in `moepad check`, where that is not the fix's own."""
    certain: bool = True
    """If not, the model may need the fix: it depends on what the build does not show."""
    on_reload: bool = False
    """It strikes only if the weights are reloaded."""
    missed: bool = False
    """The fix has not mended it, even if the fix is applied."""


class Fix(NamedTuple):
    id: str
    symptom: str
    upstream: str
    retirement: str
    patches: tuple[Patch, ...]
    faults: Callable[[ModelBuild], Iterable[Fault]]
    """Those of a built model, whether or not the fix is applied. It rules out what it can by
    vLLM's most stable names first: if it raises, the model may need the fix."""
    steps: tuple[Step, ...] = ()
    signs: tuple[Sign, ...] = ()
    """Empty for a fault that logs nothing."""
