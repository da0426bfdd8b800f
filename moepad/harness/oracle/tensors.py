"""A seeded matrix as the tensors that a checkpoint holds for it."""

import torch

from moepad.harness.oracle.weights import Projection
from moepad.shared.formats import MXFP8, NVFP4

Tensors = dict[str, torch.Tensor]
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
"""The columns that the eight nibbles of an AWQ word hold."""
# Static activation scales, with room for every value that seeded inputs lead to.
_FP8_INPUT, _NVFP4_INPUT = 2**-1, 2**-4


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Runs of columns as int32 words, the first column in the lowest bits."""
    if bits == 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return codes.flatten().view(torch.int32).view(len(codes), -1)


def _pack_awq(codes: torch.Tensor) -> torch.Tensor:
    return pack(codes.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)


def _scalar(value: float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def _integers(matrix: Projection) -> Tensors:
    codes, zeros, encoding = matrix.codes, matrix.zeros, matrix.encoding
    assert zeros is not None
    scales, bits = matrix.factors * matrix.unit, encoding.bits
    if encoding.packing == "plain":
        return {
            "weight": matrix.values().to(torch.int8),
            "weight_scale": scales,
            "input_scale": _scalar(2**-2),
        }
    if encoding.packing == "compressed-tensors":
        return {
            "weight_packed": pack(codes, bits),
            "weight_scale": scales,
            "weight_zero_point": pack(zeros.T, bits).T,
            "weight_shape": torch.tensor(codes.shape, device="cpu"),
        }
    if encoding.packing in ("awq", "quark"):
        names = "qweight qzeros scales"
        names = "weight weight_zero_point weight_scale" if encoding.packing == "quark" else names
        return dict(
            zip(names.split(), (*map(_pack_awq, (codes.T, zeros.T)), scales.T), strict=True)
        )
    columns = torch.arange(codes.shape[1], dtype=torch.int32, device="cpu")
    return {
        "qweight": pack(codes, bits).T,
        "qzeros": pack(zeros.T - 1, bits),
        "scales": scales.T,
        "g_idx": columns // (encoding.group or len(columns)),
    }


def _fp8(matrix: Projection) -> Tensors:
    """The largest value is 384, near FP8's limit, as is usual."""
    if not matrix.encoding.rows:
        scale = _scalar(matrix.unit / 32)
        values = matrix.dense() / scale
    else:
        mx = matrix.encoding == MXFP8
        scale = matrix.e8m0_scales(1 / 64) if mx else matrix.factors * (matrix.unit / 64)
        values = matrix.values() * 64
    return {
        "weight": values.to(torch.float8_e4m3fn),
        "weight_scale": scale,
        "weight_scale_inv": scale,
        "input_scale": _scalar(_FP8_INPUT),
    }


def _fp4(matrix: Projection) -> Tensors:
    codes = {"weight": matrix.codes, "weight_packed": matrix.codes}
    if matrix.encoding != NVFP4:
        return codes | {"weight_scale": matrix.e8m0_scales(), "input_scale": _scalar(_FP8_INPUT)}
    return codes | {
        "weight_scale": matrix.factors.to(torch.float8_e4m3fn),
        "weight_scale_2": _scalar(matrix.unit),
        "input_scale": _scalar(_NVFP4_INPUT),
        "weight_global_scale": _scalar(1 / matrix.unit),
        "input_global_scale": _scalar(1 / _NVFP4_INPUT),
    }


def stored(matrix: Projection) -> Tensors:
    """The matrix's tensors, by the last part of their names in every writer's spelling. A layer
    takes those it has."""
    writers = {"int": _integers, "fp8": _fp8, "fp4": _fp4}
    write = writers.get(matrix.encoding.values, lambda plain: {"weight": plain.dense().bfloat16()})
    tensors = write(matrix) | ({} if matrix.bias is None else {"bias": matrix.bias})
    return {name: tensor.contiguous() for name, tensor in tensors.items()}
