"""The pads that vLLM declares to AITER, and the one that is safe to declare."""

from dataclasses import dataclass
from enum import Enum

from moepad.shared.padding import Extent, round_down

INTERMEDIATE_STEP = 64
HIDDEN_STEP = 128


class Scheme(Enum):
    """The weight and activation formats of a layer, as vLLM reports them."""

    W4A16 = "W4A16"
    W4A4 = "W4A4"
    OTHER = "not MXFP4"


class Scope(Enum):
    """The values of VLLM_MOEPAD_AITER_SCOPE."""

    ALL = "all"
    BIAS_FREE = "bias-free"


@dataclass(frozen=True)
class LayerKind:
    scheme: Scheme
    bias: bool = False
    situ: bool = False


@dataclass(frozen=True)
class PadDecision:
    pad: int
    """The `intermediate_pad` that AITER should get."""
    reason: str


def declared_hidden_pad(hidden: Extent, *, situ: bool = False) -> int:
    """Never dropped: the activations in those columns need not be zero."""
    return hidden.pad if situ else round_down(hidden.pad, HIDDEN_STEP)


def declared_intermediate_pad(nominal_pad: int, *, doubled: bool, situ: bool = False) -> int:
    """What stock vLLM makes of allocated minus logical / ranks.

    `doubled` is for the releases and schemes that double it when the MoE's TP size is 1.
    """
    if situ:
        return nominal_pad
    return round_down(nominal_pad, INTERMEDIATE_STEP) * (2 if doubled else 1)


def hidden_live_rows(declared: int, intermediate: Extent) -> int:
    """The live rows that a kernel skips when it is told of `declared` rows of padding."""
    return min(max(declared - intermediate.pad, 0), intermediate.live)


def may_leave_undeclared(kind: LayerKind) -> tuple[bool, str]:
    """Whether declaring no intermediate pad is known to keep the result, and why."""
    if kind.situ:
        return False, "SITU's kernel zeroes its scratch only when the pad is positive"
    if kind.scheme is Scheme.OTHER:
        return False, "only MXFP4 layers are known to have zero-filled padding"
    return True, "padded weights and biases are zero, so those columns add nothing"


def choose_intermediate_pad(
    kind: LayerKind,
    intermediate: Extent,
    stock: int,
    scope: Scope = Scope.ALL,
    *,
    doubled: bool = False,
) -> PadDecision:
    """The pad to declare on a layer for which stock vLLM declares `stock`.

    Where vLLM has `doubled` the pad, it can declare only every other step.
    """
    allowed, reason = may_leave_undeclared(kind)
    if not allowed:
        return PadDecision(stock, reason)
    if scope is Scope.ALL or (kind.scheme is Scheme.W4A16 and not kind.bias):
        return PadDecision(0, reason)
    # Never above stock: a pad that stock would not declare is a shape that nobody has run.
    safe = min(stock, round_down(intermediate.pad, INTERMEDIATE_STEP * (2 if doubled else 1)))
    return PadDecision(safe, "the largest pad, up to stock's, that covers no live row")


def pad_fault(kind: LayerKind, intermediate: Extent, declared: int) -> tuple[bool, str] | None:
    """Whether the pad that stock vLLM declares is certain to do harm, and the words for it."""
    if declared <= 0 or not may_leave_undeclared(kind)[0]:
        return None
    detail = (
        f"{intermediate.live} live columns are padded to {intermediate.allocated}, "
        f"and AITER is told of {declared}"
    )
    if hidden := hidden_live_rows(declared, intermediate):
        return True, f"{detail}, which covers {hidden} live ones"
    if kind.bias:
        return False, f"{detail}; what it does with the pad of a biased layer depends on its kernel"
    if kind.scheme is Scheme.W4A4:
        return False, f"{detail}; the NaN is reported for W4A16, and this layer is W4A4"
    return True, detail
