"""What the fixes remember about one layer."""

from enum import Enum
from typing import NamedTuple

from moepad.shared.fix import Fault
from moepad.shared.padding import Extent

_ATTRIBUTE = "_moepad_state"


class Share(NamedTuple):
    """One rank's part of the intermediate size."""

    logical: int
    columns: range


class Axis(NamedTuple):
    """One dimension of a matrix on one rank."""

    logical: int
    columns: range
    """The checkpoint's, which come first. Zeros follow."""
    width: int
    ranks: int = 1
    rank: int = 0


class Reading(Enum):
    FAILED = "failed"
    """The check raised, so nothing is known of the padding."""
    DUMMY = "dummy"
    """The weights are random, padding included, and were not read."""
    READ = "read"


class ZeroFill(NamedTuple):
    """What the check of the padding found during one load."""

    reading: Reading
    layer_name: str = ""
    extent: Extent | None = None
    dirty: tuple[str, ...] = ()
    problem: str = ""


class LayerState(NamedTuple):
    share: Share | None = None
    """Set where the loader's columns are not the ones that the config implies."""
    resharded_by: str = ""
    """The fix that chose `share`, which vLLM does not know of."""
    for_speed: bool = False
    """Whether stock vLLM would have run the layer right, only slower."""
    fault: Fault | None = None
    """What stock vLLM would have got wrong."""
    fits_stock: bool = False
    """Whether a rank's tensors have the shapes of stock vLLM's, and yet other contents."""
    spare_experts: int = 0
    """How many experts the layer has beyond the checkpoint's, over all ranks."""
    own_width: bool = False
    """Whether the ranks differ in width, and take the fuller shares in turn."""
    finer: int = 1
    """Over how many of the layer's groups each of the checkpoint's scales is repeated."""
    checkpoint_size: int | None = None
    """The intermediate size in the checkpoint, where vLLM is asked for a wider layer."""
    converted: bool = False
    """Whether weights have been converted for the kernel before. Only the first can be dummies."""
    stock_pad: int | None = None
    """The `intermediate_pad` that vLLM asked for, before we first lowered it."""
    axes: tuple[Axis, ...] = ()
    """Of a widened linear layer: the dimension that TP cuts, in each matrix that it stacks."""
    zero_fill: ZeroFill | None = None
    """Left by the weights' conversion for the kernel that is built next, which takes it."""


def state_of(config: object) -> LayerState:
    """`config` is a layer's FusedMoEConfig, a linear layer or an embedding."""
    state: LayerState = getattr(config, "__dict__", {}).get(_ATTRIBUTE, LayerState())
    return state


def remember(config: object, state: LayerState) -> None:
    setattr(config, _ATTRIBUTE, state)
