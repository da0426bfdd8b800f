"""Run inside a rank by test_small_checkpoint.py."""

import torch

from moepad.harness.oracle import fp4
from moepad.prove.whole.checkpoint import small_checkpoints
from moepad.prove.whole.seeding import Seeder


def shrunk(rank, scratch, request, headers):
    return small_checkpoints(request, [headers], scratch / "config")[0]


def _nibbles(words, dim):
    parts = torch.stack([(words >> shift) & 15 for shift in range(0, 32, 4)], dim + 1)
    return parts.flatten(dim, dim + 1).float()


def _dense(parts):
    """By each format's own definition. The order of a word's nibbles has no bearing here."""
    if "qweight" in parts:
        is_gptq = parts["qweight"].shape[1] == parts["scales"].shape[1]
        codes, zeros = _nibbles(parts["qweight"], int(not is_gptq)), _nibbles(parts["qzeros"], 1)
        by_group = codes.unflatten(0, (len(zeros), -1)) - (zeros + is_gptq)[:, None]
        return by_group * parts["scales"][:, None]
    codes = parts["weight"]
    values = fp4.unpack(codes) if codes.dtype == torch.uint8 else codes.float()
    scales = parts.get("weight_scale", parts.get("weight_scale_inv", torch.ones(1, 1)))
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    blocks = values.view(len(scales), -1, scales.shape[1], values.shape[1] // scales.shape[1])
    return blocks * scales[:, None, :, None] * parts.get("weight_scale_2", 1)


def spread(rank, scratch, headers):
    """The root mean square of the seeded matrix, and whether a second seeding gives the same."""
    first, second = (
        {name.partition(".")[2]: seeder.tensor(name) for name in headers}
        for seeder in (Seeder(headers, 4, 0, torch.device("cpu")) for _ in range(2))
    )
    return float(_dense(first).square().mean().sqrt()), _dense(first).equal(_dense(second))
