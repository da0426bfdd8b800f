"""Reads integer experts as Marlin's kernel does, given vLLM's own scales and zero points.

Only the repacking of the weights needs a GPU. It is left out, so they keep their packing.
"""

from typing import Any

import torch

from moepad.harness.oracle.tensors import AWQ_ORDER
from moepad.matrix.standins import labels
from moepad.matrix.standins.usage import require, stand_in
from moepad.shared.formats import Encoding


@stand_in(labels.MARLIN)
def keep_packing(weights: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return weights


@stand_in(labels.MARLIN)
def keep_fp4_layer(layer: Any, *_: Any, **__: Any) -> None:
    """Stands in for the repacking of compressed-tensors MXFP4, which vLLM does not pad. Marlin's
    tiles are 64 by 128."""
    hidden, inner = layer.w2_weight.shape[1], 2 * layer.w2_weight.shape[2]
    require(hidden % 64 == inner % 64 == 0 == hidden * inner % 8192, "Invalid thread config")


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    shifts = torch.arange(0, 32, bits, device=words.device)
    return words[..., None].bitwise_right_shift(shifts).bitwise_and(2**bits - 1).flatten(-2)


def _undo(values: torch.Tensor, order: Any) -> torch.Tensor:
    back = torch.tensor(order, device=values.device).argsort()
    return values.reshape(-1, len(order))[:, back].reshape(values.shape)


def _dense_fallback(
    encoding: Encoding, words: torch.Tensor, scales: torch.Tensor, zeros: Any
) -> torch.Tensor:
    """Older releases run Triton on a size that Marlin cannot take, even when asked for Marlin."""
    codes = _unpack(words.view(torch.int32), encoding.bits).unflatten(1, (scales.shape[1], -1))
    middle = torch.full_like(scales, 2 ** (encoding.bits - 1))
    if encoding.zeros:
        middle = _unpack(
            zeros.T.flatten().view(torch.int32).view(zeros.shape[1], -1), encoding.bits
        ).T
    matrix: torch.Tensor = ((codes - middle[..., None]).float() * scales[..., None]).flatten(1)
    return matrix


def dense_integers(encoding: Encoding, experts: Any, stem: str, index: int) -> torch.Tensor:
    from vllm.model_executor.layers.quantization.utils.marlin_utils import get_scale_perms

    given, number = (
        experts.quant_method.get_fused_moe_quant_config(experts),
        {"w13": 1, "w2": 2}[stem],
    )
    names = (f"{stem}_{name}" for name in ("qweight", "weight_packed", "weight"))
    words = next(getattr(experts, name) for name in names if hasattr(experts, name))[index]
    scales = getattr(given, f"w{number}_scale")[index]
    stored_zeros = getattr(given, f"w{number}_zp")[index] if encoding.zeros else None
    if words.dtype == torch.uint8:
        return _dense_fallback(encoding, words, scales, stored_zeros)
    if encoding.packing == "awq":
        codes = _undo(_unpack(words, 4), AWQ_ORDER)
    else:
        codes = _unpack(words.T, encoding.bits).T
    grouped, single = get_scale_perms()
    # The kernel tells the two orders apart by the number of groups, and by nothing else.
    scales = _undo(scales, grouped if len(scales) > 1 else single).float()
    zeros = torch.full_like(scales, 2 ** (encoding.bits - 1))
    if stored_zeros is not None:
        packed = _unpack(stored_zeros, encoding.bits)
        zeros = _undo(_undo(packed, AWQ_ORDER if encoding.bits == 4 else (0, 2, 1, 3)), grouped)
    by_group = codes.unflatten(0, (len(scales), -1))
    matrix: torch.Tensor = ((by_group - zeros[:, None]) * scales[:, None]).flatten(0, 1).T
    return matrix
