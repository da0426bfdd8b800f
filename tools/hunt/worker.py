"""`prove`'s worker, in which Humming compiles only the kernels that a batch runs.

Left alone it compiles about 30 for each shape, one for each range of batch sizes.
"""

import json
import os
from functools import cache
from typing import Any

import wrapt

from moepad.harness.configure import hide_humming
from moepad.prove import worker
from tools.hunt.grid import WITHOUT_HUMMING


@cache
def _ranges(layer: str, compute: str | None, tuning: str | None) -> Any:
    from humming.kernel.humming import HummingKernel

    return HummingKernel._resolve_configs(layer, compute, tuning)[2]


def _compile_on_use(ops: Any) -> None:
    gemm = ops.humming_gemm

    def one_kernel(**given: Any) -> Any:
        ranges = _ranges(given["layer_config"], given["compute_config"], given["tuning_config"])
        rows = given["valid_shape_m"] or len(given["inputs"]) * given["top_k"]
        [own] = (config for low, high, config in ranges if low < rows <= high)
        return gemm(**given | {"tuning_config": json.dumps(own)})

    ops.humming_gemm = one_kernel


def work(*args: Any) -> None:
    if os.environ.get(WITHOUT_HUMMING):
        hide_humming()
    wrapt.register_post_import_hook(_compile_on_use, "humming.ops")
    worker.work(*args)
