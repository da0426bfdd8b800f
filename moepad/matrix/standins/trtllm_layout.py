"""The weight layout of FlashInfer's TRT-LLM kernels, and the way back from it."""

import torch

from moepad.harness.oracle import fp4
from moepad.matrix.standins import labels
from moepad.matrix.standins.usage import require, stand_in

decoded: dict[int, torch.Tensor] = {}
"""Dense weights by address. Every conversion empties it, so a reload is seen."""


def unshuffle_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The kernel wants each 32 rows reordered as four runs of eight."""
    return tensor.reshape(-1, 4, 8, *tensor.shape[1:]).transpose(1, 2).flatten(0, 2)


@stand_in(labels.TRTLLM_INTERLEAVE)
def block_scale_interleave(unswizzled_sf: torch.Tensor) -> torch.Tensor:
    """Tiles of 128 rows by 4 columns, padded with zeros."""
    require(unswizzled_sf.dtype in (torch.uint8, torch.bfloat16), "scales must be uint8 or bf16")
    decoded.clear()
    rows, columns = unswizzled_sf.shape[-2:]
    padded = torch.nn.functional.pad(unswizzled_sf, (0, -columns % 4, 0, -rows % 128))
    return padded.reshape(-1, 4, 32, padded.shape[-1] // 4, 4).transpose(1, 3).flatten()


def dense_bf16(weights: torch.Tensor, columns: int) -> torch.Tensor:
    """One expert's matrix, which is stored in runs of 64 columns."""
    require(columns % 128 == 0, "the second dimension of weights must be a multiple of 128")
    return unshuffle_rows(weights.reshape(columns // 64, -1, 64).transpose(0, 1).flatten(1)).float()


def dense(codes: torch.Tensor, scales: torch.Tensor, shuffled: bool = True) -> torch.Tensor:
    """One expert's matrix. Groups of 32 have E8M0 scales (MXFP4), groups of 16 E4M3 (NVFP4).

    The CUTLASS kernels take the same tiles of scales, but rows that are not `shuffled`.
    """
    in_order = unshuffle_rows if shuffled else torch.clone
    if codes.data_ptr() not in decoded:
        rows, groups = len(codes), scales.numel() // len(codes)
        tiles = scales.view(torch.uint8).view(-1, groups // 4, 32, 4, 4)
        linear = in_order(tiles.transpose(1, 3).reshape(rows, groups))
        is_mx = codes.shape[1] * 2 // groups == 32
        factors = fp4.from_e8m0(linear) if is_mx else linear.view(torch.float8_e4m3fn).float()
        decoded[codes.data_ptr()] = fp4.dequantize(in_order(codes), factors)
    return decoded[codes.data_ptr()]
