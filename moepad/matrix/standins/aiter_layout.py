"""Stand-ins for AITER's weight and scale shuffles.

They keep the real ones' shape rules, padding and gate/up order, but not their order of bytes.
"""

import torch

from moepad.harness.oracle import fp4
from moepad.matrix.standins import labels
from moepad.matrix.standins.usage import require, stand_in

_TILE = 16

decoded: dict[int, torch.Tensor] = {}
"""Dense weights by address. Every shuffle empties it, so a reload is seen."""


def _interleave(rows: torch.Tensor, experts: int) -> torch.Tensor:
    """Gate and up, from two halves to alternating runs of 16 rows."""
    return rows.reshape(experts, 2, -1, _TILE, rows.shape[-1]).transpose(1, 2).reshape(rows.shape)


def _deinterleave(rows: torch.Tensor) -> torch.Tensor:
    return rows.reshape(-1, 2, _TILE, rows.shape[-1]).transpose(0, 1).reshape(rows.shape)


@stand_in(labels.AITER_SHUFFLES)
def shuffle_weight(
    x: torch.Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
) -> torch.Tensor:
    decoded.clear()
    data = x.view(torch.uint8)
    experts, rows, columns = data.shape
    require(tuple(layout) == (16, 16) and not use_int4, "the stand-in models only 16 x 16 tiles")
    require(rows % _TILE == 0, f"{rows} rows are no multiple of {_TILE}")
    require(columns % (64 if is_guinterleave else 32) == 0, f"{columns} bytes a row are unaligned")
    if is_guinterleave and gate_up:
        data = _interleave(data, experts)
    tiles = data.reshape(-1, _TILE, columns // _TILE, _TILE).transpose(1, 2)
    shuffled = tiles.reshape(data.shape).view(x.dtype)
    shuffled.is_shuffled = True  # type: ignore[attr-defined]
    return shuffled


@stand_in(labels.AITER_SHUFFLES)
def shuffle_scale(
    src: torch.Tensor,
    experts_cnt: int | None = None,
    is_guinterleave: bool = False,
    gate_up: bool = False,
) -> torch.Tensor:
    require(src.ndim == 2, "scale must be a 2D tensor")
    require(experts_cnt or not is_guinterleave, "is_guinterleave needs experts_cnt")
    data = src.view(torch.uint8)
    if is_guinterleave and gate_up:
        data = _interleave(data, experts_cnt or 1)
    missing = (0, -data.shape[1] % 8, 0, 0 if is_guinterleave else -len(data) % 256)
    return torch.nn.functional.pad(data, missing, value=127).view(src.dtype)


def shuffle_weight_a16w4(src: torch.Tensor, NLane: int, gate_up: bool) -> torch.Tensor:
    shuffled: torch.Tensor = shuffle_weight(src, (NLane, 16), False, True, gate_up)
    return shuffled


def shuffle_scale_a16w4(src: torch.Tensor, experts_cnt: int, gate_up: bool) -> torch.Tensor:
    shuffled: torch.Tensor = shuffle_scale(src, experts_cnt, True, gate_up)
    return shuffled


def dense(
    weights: torch.Tensor, scales: torch.Tensor, index: int, interleaved: bool
) -> torch.Tensor:
    """One expert's matrix, gate rows before up rows, from MXFP4, per-tensor FP8 or BF16."""
    data = weights.view(torch.uint8)[index]
    if data.data_ptr() not in decoded:
        rows, columns = data.shape
        codes = data.view(-1, columns // _TILE, _TILE, _TILE).transpose(1, 2).reshape(data.shape)
        if weights.dtype == torch.bfloat16:
            matrix = codes.view(weights.dtype).float()
        elif weights.dtype == torch.float8_e4m3fn:
            matrix = codes.view(weights.dtype).float() * scales[index]
        else:
            own = scales.view(torch.uint8).flatten(0, -2)[index * rows :][:rows, : columns // 16]
            if interleaved:
                codes, own = _deinterleave(codes), _deinterleave(own)
            matrix = fp4.dequantize(codes, fp4.from_e8m0(own))
        decoded[data.data_ptr()] = matrix
    return decoded[data.data_ptr()]
