"""Qwen3.8-Flash-Next stacks its indexer's projection, which every rank holds whole, on q, k and v.

The layer is no QKVParallelLinear, and its fourth part is not cut by head. On ROCm and with LoRA the
two projections stay apart, and need nothing of this.
"""

from typing import Any

from moepad.load_fix.reshard.heads import current_plans, slot_axis
from moepad.load_fix.reshard.linears import cut_sizes, is_cut, widen_linear
from moepad.shared.fix import Function, Patch
from moepad.shared.head_plan import Mixer
from moepad.shared.state import Axis


def _wrap_init(original: Function) -> Function:
    def init(linear: Any, *args: Any, **kwargs: Any) -> None:
        original(linear, *args, **kwargs)
        if not (plan := current_plans().get(Mixer.ATTENTION)) or not is_cut(linear):
            return
        *qkv, index = cut_sizes(linear)
        axes = [slot_axis(plan, linear.tp_rank, size, keys=n > 0) for n, size in enumerate(qkv)]
        rows = index // linear.tp_size
        # The output projection checks the ranks' cover, and logs the effect.
        widen_linear(
            linear, plan.mixer.fix_id, [*axes, Axis(rows, range(rows), rows)], lambda: None
        )

    return init


PATCHES = (
    Patch(
        "vllm.models.qwen4_exp.nvidia.qsa",
        "Qwen4ExpQSAQKVIndexerLinear.__init__",
        _wrap_init,
        ("self",),
        optional=True,
    ),
)
