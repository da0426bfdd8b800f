"""Formats that vLLM picks a kernel for, loads in full, and then fails to convert at any size.

Only the installed code can say whether it still does. So such a layer is converted once while it is
empty, and is refused if that ends in the known error.
"""

import traceback
from collections.abc import Callable
from typing import NamedTuple

from moepad.shared.fix_log import logger
from moepad.shared.formats import Kind
from moepad.shared.kernels import kernel_of
from moepad.shared.layers import backend_of
from moepad.shared.plan import Layer
from moepad.shared.protocols import RoutedExperts


class _Crash(NamedTuple):
    kernel: str
    kind: Kind
    applies: Callable[[RoutedExperts], bool]
    sign: str
    """In the traceback's last lines."""
    words: str


_CRASHES = (
    _Crash(
        "HUMMING",
        "fp8",
        lambda layer: getattr(layer, "w13_input_scale", None) is not None,
        "has no attribute 'w13_input_scale'",
        "FP8 with static activation scales for Humming. Drop --moe-backend",
    ),
    _Crash(
        "VLLM_CUTLASS",
        "mxfp4",
        lambda layer: type(layer.quant_method).__name__.startswith("Quark"),
        "Unsupported mxfp4_backend",
        "Quark's MXFP4 for CUTLASS. Name another --moe-backend, such as marlin",
    ),
    _Crash(
        "MARLIN",
        "mxfp4",
        lambda layer: not layer.moe_config.is_act_and_mul,
        "assert weight.shape == ",
        "MXFP4 experts without a gate for Marlin. Use a checkpoint in another format",
    ),
)
_fails: dict[tuple[_Crash, type], bool | None] = {}


def _ends_in(sign: str, convert: Callable[[], None]) -> bool | None:
    """None for any other error, which may come of weights that are empty or have no memory."""
    try:
        convert()
    except Exception:
        logger.debug("moepad: converting an empty layer failed", exc_info=True)
        return sign in traceback.format_exc(limit=-1) or None
    return False


def crash(layer: RoutedExperts, spec: Layer, convert: Callable[[], None]) -> str:
    """Why the layer is to be refused, if so. `convert` may leave it in any state."""
    method = layer.quant_method
    kernel = kernel_of(method, backend_of(layer)).name
    for known in _CRASHES:
        if (known.kernel, known.kind) == (kernel, spec.encoding.kind) and known.applies(layer):
            if _fails.get(key := (known, type(method))) is None:
                _fails[key] = _ends_in(known.sign, convert)
            if _fails[key]:
                return f"vLLM would load the weights, and then fail to convert {known.words}"
    return ""
