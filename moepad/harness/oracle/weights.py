"""Seeded weights, adapters and inputs: the same on every rank, lane and release."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from moepad.harness.oracle import fp4
from moepad.harness.spec import Experts
from moepad.shared.formats import Encoding
from moepad.shared.padding import NVFP4_GROUP

LORA_RANK = 8
INPUT_STEP = 0.25
SITU_BETA, SITU_LINEAR_BETA = 4.0, 25.0


def _generator(*seed: int) -> torch.Generator:
    return torch.Generator("cpu").manual_seed(hash(seed) % 2**63)


def _bytes(generator: torch.Generator, rows: int, columns: int) -> torch.Tensor:
    words = torch.empty(-(-rows * columns // 8), dtype=torch.int64, device="cpu")
    words.random_(-(2**63), None, generator=generator)
    return words.view(torch.uint8)[: rows * columns].view(rows, columns)


def normal(*shape: int, seed: int, std: float = 1.0) -> torch.Tensor:
    values = torch.randn(
        shape, generator=_generator(seed, *shape), dtype=torch.float32, device="cpu"
    )
    return (values * std).bfloat16()


def unit_scale(columns: int) -> float:
    """The power of two that brings a product over `columns` random FP4 values near 1."""
    return 2.0 ** round(math.log2(0.5 / math.sqrt(columns)))


@dataclass(frozen=True)
class Projection:
    """One matrix: small values, times a factor of 1/2, 1 or 2 for each scale, times `unit`.

    The values are integers or, in every other encoding, FP4 numbers, which each holds exactly.
    """

    encoding: Encoding
    codes: torch.Tensor
    """Integers one to a byte, or FP4 two to a byte."""
    factors: torch.Tensor
    unit: float
    bias: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    """Of integers: the code that stands for 0, for each scale."""

    def to(self, device: torch.device | str) -> "Projection":
        moved: dict[str, Any] = {
            k: v.to(device) for k, v in vars(self).items() if isinstance(v, torch.Tensor)
        }
        return replace(self, **moved)

    def e8m0_scales(self, times: float = 1.0) -> torch.Tensor:
        return ((self.factors * (self.unit * times)).log2().round() + 127).to(torch.uint8)

    def _spread(self, by_scale: torch.Tensor, columns: int) -> torch.Tensor:
        if self.encoding.rows > 1:
            by_scale = by_scale.repeat_interleave(self.encoding.rows, 0)[: len(self.codes)]
        if not self.encoding.group:
            return by_scale
        return by_scale.repeat_interleave(self.encoding.group, 1)[:, :columns]

    def values(self) -> torch.Tensor:
        if self.zeros is None:
            return fp4.unpack(self.codes)
        return self.codes.float() - self._spread(self.zeros, self.codes.shape[1])

    def dense(self, device: torch.device | str | None = None) -> torch.Tensor:
        own = self.to(device) if device else self
        values = own.values()
        return values.mul_(own._spread(own.factors * own.unit, values.shape[1]))


def projection(
    encoding: Encoding, rows: int, columns: int, *seed: int, bias: bool = False
) -> Projection:
    generator, unit, zeros = _generator(*seed), unit_scale(columns), None
    integers = encoding.values == "int"
    codes = _bytes(generator, rows, columns if integers else columns // 2)
    scales = (-(-rows // (encoding.rows or 1)), -(-columns // (encoding.group or columns)))
    factors = torch.exp2((_bytes(generator, *scales) % 3).float() - 1)
    if integers:
        middle = 2 ** (encoding.bits - 1)
        # No code is 0, so that the values of a symmetric encoding average to nothing.
        codes = (codes & (2 * middle - 1)).clamp_(min=1)
        zeros = torch.full(scales, middle, dtype=torch.uint8, device="cpu")
        if encoding.zeros:
            zeros += (_bytes(generator, *scales) % 5 - 2) * (middle // 8)
        unit *= 4 / middle
    biases = normal(rows, seed=hash(seed), std=0.1) if bias else None
    return Projection(encoding, codes, factors, unit, biases, zeros)


class Expert(NamedTuple):
    gate: Projection
    """Unused in an ungated expert."""
    up: Projection
    down: Projection

    def to(self, device: torch.device | str) -> "Expert":
        return Expert(*(part.to(device) for part in self))


def seeded_expert(
    encoding: Encoding, hidden: int, intermediate: int, *seed: int, bias: bool = False
) -> Expert:
    shapes = ((intermediate, hidden), (intermediate, hidden), (hidden, intermediate))
    return Expert(
        *(projection(encoding, *shape, *seed, n, bias=bias) for n, shape in enumerate(shapes))
    )


def with_lowest_code(expert: Expert) -> Expert:
    """Puts the lowest code into every shard, as a trained checkpoint has it. Without it, Humming
    picks another kernel."""
    for part in expert:
        if part.encoding.packing != "plain":
            part.codes[::8, ::32] = 0
    return expert


def expert(spec: Experts, index: int, layer: int = 0) -> Expert:
    bias = spec.quant == "gpt-oss"
    return seeded_expert(spec.encoding, spec.hidden, spec.intermediate, layer, index, bias=bias)


def shared_expert(spec: Experts) -> torch.Tensor:
    return normal(spec.hidden, spec.hidden, seed=1, std=0.3 * spec.hidden**-0.5)


def adapter(spec: Experts) -> dict[str, torch.Tensor]:
    """LoRA matrices for all experts. Gate and up share their A, as a fused adapter's do."""
    count, hidden, intermediate = spec.count, spec.hidden, spec.intermediate
    return {
        "gate_up_a": normal(count, LORA_RANK, hidden, seed=2, std=hidden**-0.5),
        "gate_b": normal(count, intermediate, LORA_RANK, seed=3, std=0.3),
        "up_b": normal(count, intermediate, LORA_RANK, seed=4, std=0.3),
        "down_a": normal(count, LORA_RANK, intermediate, seed=5, std=intermediate**-0.5),
        "down_b": normal(count, hidden, LORA_RANK, seed=6, std=0.3),
    }


def grid_states(tokens: int, hidden: int, generator: torch.Generator) -> torch.Tensor:
    """On the FP4 grid with a 6 in every 16, so that quantising them to FP4 loses nothing."""
    states = fp4.unpack(_bytes(generator, tokens + 1, hidden // 2))[:tokens]
    states[:, ::NVFP4_GROUP] = 6
    return states


def inputs(
    spec: Experts, tokens: int, batch: int, dp_rank: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Hidden states, and router logits with no ties near the top."""
    generator = _generator(batch, dp_rank)
    states = grid_states(tokens, spec.hidden, generator)
    order = torch.rand(tokens, spec.count, generator=generator, device="cpu").argsort(-1)
    return (states * INPUT_STEP).bfloat16(), (order * -0.25).bfloat16()
