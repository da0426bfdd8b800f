"""Seeded weights, adapters and inputs: the same on every rank, lane and release."""

import math
from dataclasses import dataclass

import torch

from moepad.matrix.oracle import fp4
from moepad.matrix.spec import Experts
from moepad.shared.padding import MXFP4_GROUP, NVFP4_GROUP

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
    """One matrix: FP4 codes, times a factor of 1/2, 1 or 2 for each group, times `unit`."""

    codes: torch.Tensor
    factors: torch.Tensor
    unit: float
    bias: torch.Tensor | None

    def e8m0_scales(self) -> torch.Tensor:
        return ((self.factors * self.unit).log2().round() + 127).to(torch.uint8)

    def dense(self, device: torch.device | str = "cpu") -> torch.Tensor:
        return fp4.dequantize(self.codes.to(device), self.factors.to(device) * self.unit)


def _projection(spec: Experts, rows: int, columns: int, *seed: int) -> Projection:
    generator = _generator(*seed)
    groups = {"nvfp4": columns // NVFP4_GROUP, "fp8": 1}.get(spec.quant, columns // MXFP4_GROUP)
    codes = _bytes(generator, rows, columns // 2)
    factors = torch.exp2((_bytes(generator, rows, groups) % 3).float() - 1)
    bias = normal(rows, seed=hash(seed), std=0.1) if spec.quant == "gpt-oss" else None
    return Projection(codes, factors, unit_scale(columns), bias)


def expert(spec: Experts, index: int, layer: int = 0) -> tuple[Projection, Projection, Projection]:
    """The gate, up and down projections."""
    return (
        _projection(spec, spec.intermediate, spec.hidden, layer, index, 0),
        _projection(spec, spec.intermediate, spec.hidden, layer, index, 1),
        _projection(spec, spec.hidden, spec.intermediate, layer, index, 2),
    )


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


def inputs(
    spec: Experts, tokens: int, batch: int, dp_rank: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Hidden states and router logits.

    The states lie on the FP4 grid with a 6 in every 16, so a kernel that quantises its input to
    FP8 or FP4 loses nothing. The logits have no ties near the top.
    """
    generator = _generator(batch, dp_rank)
    states = fp4.unpack(_bytes(generator, tokens + 1, spec.hidden // 2))[:tokens]
    states[:, ::NVFP4_GROUP] = 6
    order = torch.rand(tokens, spec.count, generator=generator, device="cpu").argsort(-1)
    return (states * INPUT_STEP).bfloat16(), (order * -0.25).bfloat16()
