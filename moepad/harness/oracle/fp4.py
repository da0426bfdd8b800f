"""E2M1 values, two to a byte with the low nibble first, and a scale for each group."""

import functools

import torch

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@functools.cache
def _pairs(device: torch.device) -> torch.Tensor:
    """The two float32 values of each byte, as one word, so that a look-up moves both."""
    values = [*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)]
    pairs = [[values[byte & 15], values[byte >> 4]] for byte in range(256)]
    return torch.tensor(pairs, dtype=torch.float32, device=device).view(torch.int64).flatten()


def unpack(codes: torch.Tensor) -> torch.Tensor:
    words = _pairs(codes.device).index_select(0, codes.flatten().int())
    return words.view(codes.shape).view(torch.float32)


def from_e8m0(scales: torch.Tensor) -> torch.Tensor:
    """0xFF is NaN, as on the chips."""
    exponents = scales.view(torch.uint8).float()
    return torch.where(exponents == 255, torch.nan, torch.exp2(exponents - 127))


def dequantize(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`scales` are float32, one for each equal run of the last dimension."""
    return unpack(codes).view(*scales.shape, -1).mul_(scales[..., None]).flatten(-2)
