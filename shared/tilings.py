"""How Triton is to tile the two GEMMs of block-FP8 experts whose blocks TP cuts, on Hopper.

vLLM gives both GEMMs one tiling, made for wide shards in blocks of 128. On a narrow shard the first
has few tiles and a long sum, and the second has many tiles and a short one.
`python -m tools.bench.tune_triton` holds these rules to a search.
"""

import math
from typing import NamedTuple

BLOCKS = (64, 128)
"""The sizes of the scales' blocks that have been tuned."""


class Tiling(NamedTuple):
    rows: int
    columns: int
    stages: int


def tilings(block: int, experts: int, width: int, rows: float) -> tuple[Tiling, Tiling] | None:
    """`rows` are the tokens that all of a rank's experts get. None leaves the choice to vLLM."""
    each = rows / experts
    if each > 24:
        tiling = Tiling(64, 128, 4) if each > 128 else Tiling(32, 128, 3)
        return (tiling, tiling) if block == 64 else None
    # While there are too few tiles to fill the GPU, only a deep pipeline hides their loads.
    tiles = experts * (1 - math.exp(-each)) * 2 * width / 64
    stages = 8 if tiles * block <= 400 * 64 else 5 if tiles <= 560 else 3
    first = Tiling(16, 32 if tiles <= 50 else 64, stages)
    if each > 8 or tiles > 900:  # more than the GPU runs at once
        first = Tiling(16, 128, 3)
    if block == 128:
        return first, Tiling(16, 128 if each > 8 else 64, 3 if rows <= 10 else 2)
    return first, Tiling(16, 256, 2) if width == 64 and rows > 100 else Tiling(16, 128, 3)
