"""Which MXFP4 kernels AITER chooses on gfx950, and which columns each of them touches."""

import csv
import enum
import functools
import os
import re
from dataclasses import dataclass

from moepad.harness.aiter_tuning import BF16, BYPASS, COMPUTE_UNITS, FAULTY, FP4, FP8, TABLE
from moepad.matrix.standins.usage import require
from moepad.shared.padding import round_down, round_up

CK_TILE = ("cktile_moe_stage1", "cktile_moe_stage2")
CK = ("ck_moe_stage1", "ck_moe_stage2_fwd")
_FLYDSL_STAGE_1 = re.compile(r"flydsl_moe1_a(\w+?)_wfp4_bf16_t\d+x(\d+)x(\d+)(\w*)")
_KEY = ("cu_num", "token", "model_dim", "inter_dim", "expert", "topk", "q_dtype_a")
_SHORT = {FP8: "fp8", FP4: "fp4", BF16: "bf16"}
_V41_RANKS = ((5120, 640), (5120, 384))
_GPT_OSS_AT_TP1 = (3072, 3072)


class ActivationType(enum.IntEnum):
    No = -1
    Silu = 0
    Gelu = 1
    Swiglu = 2
    Situv2 = 3


@dataclass(frozen=True)
class Problem:
    """One call, as AITER's dispatch sees it."""

    tokens: int
    hidden: int
    inner: int
    experts: int
    top_k: int
    activation: int
    interleaved: bool

    @property
    def tier(self) -> int:
        return 1 << max(self.tokens - 1, 0).bit_length()

    @property
    def activation_dtype(self) -> str:
        if self.activation == ActivationType.Situv2:
            return BF16
        if self.interleaved:  # vLLM sets this bound to 0 for DeepSeek's layers
            return BF16 if self.tokens < int(os.getenv("AITER_BF16_FP8_MOE_BOUND", "256")) else FP8
        return BF16 if self.activation == ActivationType.Swiglu and self.tokens < 256 else FP4


@functools.cache
def _read(files: str) -> dict[tuple[str, ...], tuple[str, str]]:
    rows: dict[tuple[str, ...], tuple[str, str]] = {}
    for name in files.split(os.pathsep):
        with open(name, newline="") as file:
            for row in csv.DictReader(file):
                if (row["q_dtype_w"], row["q_type"]) == (FP4, "QuantType.per_1x32"):
                    kernels = (row["kernelName1"], row["kernelName2"])
                    rows.setdefault(tuple(row[column] for column in _KEY), kernels)
    return rows


def _tuned(problem: Problem, dtype: str) -> tuple[str, str] | None:
    shape = (problem.hidden, problem.inner)
    if int(os.getenv(BYPASS, "0")):
        return None
    if files := os.getenv(TABLE):
        key = (COMPUTE_UNITS[0], problem.tier, *shape, problem.experts, problem.top_k, dtype)
        return _read(files).get(tuple(map(str, key)))
    # The stand-in's own table holds for any count of experts, since the cases have only a few.
    if dtype == FP8 and shape in _V41_RANKS:
        return next(((t.stage1, t.stage2) for t in FAULTY if problem.tier in t.tokens), None)
    if dtype == FP8 and shape == _GPT_OSS_AT_TP1:
        return "flydsl_moe1_afp8_wfp4_bf16_t32x128x256_w2_gui_fp8", CK_TILE[1]
    return None


def choose(problem: Problem, asked_dtype: str) -> tuple[str, str]:
    """The names of both stages' kernels. Untuned, FlyDSL's are those of batches under 2048."""
    dtype = asked_dtype or problem.activation_dtype
    if tuned := _tuned(problem, dtype):
        return tuned
    clamped, situ = (
        problem.activation == kind for kind in (ActivationType.Swiglu, ActivationType.Situv2)
    )
    if (clamped and problem.interleaved) or (dtype == BF16 and not situ):
        return CK_TILE
    kind = f"a{_SHORT[dtype]}_wfp4_bf16_t32x128"
    return (
        f"flydsl_moe1_{kind}x256_w2{'_gui' if dtype == FP8 else ''}",
        f"flydsl_moe2_{kind}x{128 if problem.inner % 256 else 256}_atomic_bnt2",
    )


def heeds_pads(kernel: str, bias: bool) -> bool:
    return kernel.startswith("cktile_") or (kernel.startswith("flydsl_") and not bias)


def stage_1_columns(kernel: str, inner: int, pad: int) -> tuple[int, int]:
    """How many columns get their weights, and how many are written at all."""
    if not kernel.startswith("flydsl_"):
        require(kernel in CK or kernel.startswith("cktile_"), f"not modelled: {kernel}")
        return inner - round_down(pad, 64), inner
    if not (parts := _FLYDSL_STAGE_1.fullmatch(kernel)):
        raise ValueError(f"Invalid FlyDSL kernel name: {kernel}")
    dtype, tile_n, tile_k, options = parts[1], int(parts[2]), int(parts[3]), parts[4]
    if dtype == "bf16":  # a kernel of its own, which is not told of the pad
        return inner, inner
    tile = tile_n // 2 if "_gui" in options else tile_n  # interleaved, gate and up share a tile
    wanted = inner - pad
    # The launch adds what stage 2 reads beyond those, but once, where gate and up each need it.
    # The swizzle counts the tiles again, and adds nothing.
    if "_xcd" not in options:
        wanted += -wanted % (tile_k // 2) // 2
    written = min(round_up(wanted, tile), inner)
    return written, written


def stage_2_columns(inner: int, pad: int) -> int:
    """How many columns are read."""
    return inner - round_down(pad, 128)
