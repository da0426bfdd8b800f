"""Whether `prove` can write the tensors that vLLM made to load a layer's checkpoint into."""

from collections.abc import Callable
from typing import Any

from moepad.shared import formats
from moepad.shared.errors import UndeterminedError
from moepad.shared.formats import Encoding


def writable(method: Any, read: Callable[[], Encoding]) -> Encoding:
    if formats.orders_activations(method):
        raise UndeterminedError("prove cannot write weights with activation ordering")
    try:
        encoding = read()
    except LookupError as error:
        raise UndeterminedError(f"prove cannot write this format: {error}") from None
    if encoding.values == "int":
        known = encoding.bits in (4, 8) and encoding.packing != "plain"
        known = known and (encoding.packing != "quark" or encoding.zeros)
        known = known or encoding == Encoding("int", bits=8)
    else:
        grouped = (formats.MXFP4, formats.NVFP4, formats.MXFP8)
        known = encoding.group in (0, encoding.rows) or encoding in grouped
    if not known:
        raise UndeterminedError(f"prove cannot write the format of {type(method).__name__}")
    return encoding


def require_all(tensors: dict[str, Any], written: set[str], method: Any) -> None:
    """A tensor that nothing was written to would make the layer wrong through our fault."""
    own = {"g_idx", "g_idx_sort_indices", "bias"}  # vLLM fills these, or they may stay zero
    loadable = {name for name, tensor in tensors.items() if hasattr(tensor, "weight_loader")}
    online = any(tensor.is_meta for tensor in tensors.values())
    if not online and (missing := sorted(loadable - written - own)):
        raise UndeterminedError(
            f"prove cannot write {', '.join(missing)} for {type(method).__name__}"
        )
