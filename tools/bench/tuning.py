"""Stock vLLM under other Triton tiles, as an operator could give it in VLLM_TUNED_CONFIG_FOLDER."""

from collections.abc import Callable
from itertools import product

import torch

from moepad.load_fix.reshard.tiles import as_config
from moepad.shared.tilings import Tiling
from tools.bench.cold import ColdGraphs


def capture(
    graphs: ColdGraphs, call: Callable[[], object], tokens: int
) -> list[torch.cuda.CUDAGraph]:
    """A graph for each tiling, which both GEMMs share. vLLM cuts the step to an FP8 block."""
    from vllm.model_executor.layers.fused_moe import override_config

    found, heights = [], (16,) if tokens <= 256 else (64, 128)
    for rows, columns, step in product(heights, (32, 64, 128), (32, 64)):
        with override_config(as_config(Tiling(rows, columns, 3), step)):
            call()  # compiles
            found.append(graphs.capture(call))
    return found
