"""Reads integer experts as Marlin's kernel does, given vLLM's own scales and zero points.

Only the repacking of the weights needs a GPU. It is left out, so they keep their packing.
"""

from typing import Any

import torch

from moepad.matrix.encodings import Encoding
from moepad.matrix.oracle.tensors import AWQ_ORDER
from moepad.matrix.standins import labels
from moepad.matrix.standins.usage import require, stand_in


@stand_in(labels.MARLIN)
def keep_packing(weights: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return weights


@stand_in(labels.MARLIN)
def keep_fp4_layer(layer: Any, *_: Any, **__: Any) -> None:
    """For compressed-tensors MXFP4, which vLLM does not pad. Marlin's tiles are 64 by 128."""
    hidden, inner = layer.w2_weight.shape[1], 2 * layer.w2_weight.shape[2]
    require(hidden % 64 == inner % 64 == 0 == hidden * inner % 8192, "Invalid thread config")


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    shifts = torch.arange(0, 32, bits, device=words.device)
    return words[..., None].bitwise_right_shift(shifts).bitwise_and(2**bits - 1).flatten(-2)


def _undo(values: torch.Tensor, order: Any) -> torch.Tensor:
    back = torch.tensor(order, device=values.device).argsort()
    return values.reshape(-1, len(order))[:, back].reshape(values.shape)


def dense_integers(encoding: Encoding, experts: Any, stem: str, index: int) -> torch.Tensor:
    from vllm.model_executor.layers.quantization.utils.marlin_utils import get_scale_perms

    given, number = experts.quant_method.moe_quant_config, {"w13": 1, "w2": 2}[stem]
    words, scales = (
        getattr(experts, f"{stem}_weight")[index],
        getattr(given, f"w{number}_scale")[index],
    )
    if encoding.packing == "awq":
        codes = _undo(_unpack(words, 4), AWQ_ORDER)
    else:
        codes = _unpack(words.T, encoding.bits).T
    grouped, single = get_scale_perms()
    # The kernel tells the two orders apart by the number of groups, and by nothing else.
    scales = _undo(scales, grouped if len(scales) > 1 else single).float()
    zeros = torch.full_like(scales, 2 ** (encoding.bits - 1))
    if encoding.zeros:
        packed = _unpack(getattr(given, f"w{number}_zp")[index], encoding.bits)
        zeros = _undo(_undo(packed, AWQ_ORDER if encoding.bits == 4 else (0, 2, 1, 3)), grouped)
    by_group = codes.unflatten(0, (len(scales), -1))
    matrix: torch.Tensor = ((by_group - zeros[:, None]) * scales[:, None]).flatten(0, 1).T
    return matrix
