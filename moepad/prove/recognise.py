"""How a layer's checkpoint is encoded, read off the tensors that vLLM made to load it into."""

from typing import Any

import torch

from moepad.matrix.encodings import FLOAT, FP8_TENSOR, MXFP4, MXFP8, NVFP4, Encoding
from moepad.shared.errors import UndeterminedError
from moepad.shared.layers import orders_activations

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def _setting(method: Any, *names: str) -> Any:
    """From a quantisation method, or from the settings that it holds."""
    for holder in ("scheme", "weight_quant", "quant_config"):
        for owner in (getattr(method, holder, None), method):
            for name in names:
                if (value := getattr(owner, name, None)) is not None:
                    return value
    return None


def _gptq_or_awq(method: Any) -> Encoding:
    config = method.quant_config
    awq = "awq" in getattr(config, "linear_quant_method", type(config).__name__).lower()
    zeros = awq or not getattr(config, "is_sym", not getattr(config, "has_zp", False))
    return Encoding(
        "int",
        max(config.group_size, 0),
        bits=config.weight_bits,
        zeros=zeros,
        packing="awq" if awq else "gptq",
    )


def recognise(tensors: dict[str, Any], method: Any, rows: int, columns: int) -> Encoding:
    """Of the first matrix, whose columns no rank cuts. `tensors` go by the end of their names."""
    if orders_activations(method):
        raise UndeterminedError("prove cannot write weights with activation ordering")
    weight = next(
        (tensors[n] for n in ("weight", "weight_packed", "qweight") if n in tensors), None
    )
    scale = next((tensors[n] for n in ("weight_scale", "weight_scale_inv") if n in tensors), None)
    found = None
    if "qweight" in tensors:
        found = _gptq_or_awq(method)
    elif weight is not None and weight.dtype in (torch.bfloat16, torch.float16, torch.float32):
        found = FLOAT
    elif weight is not None and scale is not None:
        by_row = scale.numel() // rows
        group = round(columns / by_row) if by_row > 1 else 0
        bits = 8 * weight.nbytes // (rows * columns)
        if weight.dtype in _FP8:
            block = _setting(method, "weight_block_size", "block_structure")
            if block and block[0] == block[1]:
                found = Encoding("fp8", *block)
            elif not block or group:
                found = FP8_TENSOR if not by_row else {0: Encoding("fp8"), 32: MXFP8}.get(group)
        elif weight.dtype == torch.uint8 and bits == 4:
            found = {MXFP4.group: MXFP4, NVFP4.group: NVFP4}.get(group)
        elif weight.dtype == torch.int8 and (by_row, bits) == (1, 8):
            found = Encoding("int", bits=8)
        elif weight.dtype == torch.int32 and bits in (4, 8):
            zeros = "weight_zero_point" in tensors
            found = Encoding("int", group, bits=bits, zeros=zeros, packing="compressed-tensors")
    if found is None:
        raise UndeterminedError(f"prove cannot write the format of {type(method).__name__}")
    return found


def require_all(tensors: dict[str, Any], written: set[str], method: Any) -> None:
    """A tensor that nothing was written to would make the layer wrong through our fault."""
    own = {"g_idx", "g_idx_sort_indices", "bias"}  # vLLM fills these, or they may stay zero
    loadable = {name for name, tensor in tensors.items() if hasattr(tensor, "weight_loader")}
    online = any(tensor.is_meta for tensor in tensors.values())
    if not online and (missing := sorted(loadable - written - own)):
        raise UndeterminedError(
            f"prove cannot write {', '.join(missing)} for {type(method).__name__}"
        )
