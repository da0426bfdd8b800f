"""AITER's tuned table, which chooses its MoE kernels by shape and token count. No torch here."""

import csv
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moepad.harness.spec import Experts
from moepad.shared.padding import round_up

COMMIT = "e4048607a5"
"""Of ROCm/aiter. The table's columns, the kernels' names and the stand-in follow it."""
TABLE = "AITER_CONFIG_FMOE"
BYPASS = "AITER_BYPASS_TUNE_CONFIG"
FP8, FP4, BF16 = "torch.float8_e4m3fn", "torch.float4_e2m1fn_x2", "torch.bfloat16"
COMPUTE_UNITS = (256, 128, 64, 32)
"""Of a whole MI355X, and of its partitions."""


@dataclass(frozen=True)
class Tuning:
    """The kernels of some batch sizes, on a layer with SiLU, FP8 activations and MXFP4 weights."""

    id: str
    kind: str
    tokens: tuple[int, ...]
    """Powers of two. AITER rounds a batch up to one."""
    stage1: str
    stage2: str = "flydsl_moe2_afp8_wfp4_bf16_t32x128x128_atomic_bnt2"


FAULTY = (
    Tuning(
        "tile-64",
        "stage-1 tiles of 64",
        (1, 2, 4),
        "flydsl_moe1_afp8_wfp4_bf16_t32x64x256_w3_gui_kw4_fp8",
    ),
    Tuning(
        "xcd-swizzle",
        "stage 1's XCD swizzle",
        (32, 64),
        "flydsl_moe1_afp8_wfp4_bf16_t32x128x256_w3_gui_xcd4_fp8",
    ),
)
"""The two kinds of kernel that leave columns unwritten, at the sizes that they are tuned for."""

_COMMON = {
    "gfx": "gfx950",
    "act_type": "ActivationType.Silu",
    "dtype": BF16,
    "q_dtype_a": FP8,
    "q_dtype_w": FP4,
    "q_type": "QuantType.per_1x32",
    "use_g1u1": 1,
    "doweight_stage1": 0,
    "block_m": 32,
    "ksplit": 0,
    "run_1stage": 0,
}
_OWN = (
    "cu_num", "token", "model_dim", "inter_dim", "expert", "topk", "kernelName1", "kernelName2",
)  # fmt: skip


def pin(file: Path, layer: Experts, tunings: Sequence[Tuning]) -> dict[str, str]:
    """Writes a table of just these kernels for an unsharded layer. Returns the variables to set."""
    widths = {round_up(layer.intermediate, step) for step in (128, 256)}  # vLLM's, by release
    with file.open("w", newline="") as stream:
        table = csv.writer(stream)
        table.writerow((*_COMMON, *_OWN))
        for tuning, units, width in itertools.product(tunings, COMPUTE_UNITS, sorted(widths)):
            shape = (layer.hidden, width, layer.count, layer.top_k)
            table.writerows(
                (*_COMMON.values(), units, tokens, *shape, tuning.stage1, tuning.stage2)
                for tokens in tuning.tokens
            )
    return {TABLE: str(file), "AITER_ONLINE_TUNE": "0"}
