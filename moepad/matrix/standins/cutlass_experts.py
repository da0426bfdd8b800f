"""FlashInfer's CUTLASS kernel for unquantised SiLU experts, in plain torch."""

from importlib import import_module
from typing import Any

from torch.nn import functional

from moepad.matrix.standins import labels
from moepad.matrix.standins.mixture import mix, swiglu
from moepad.matrix.standins.usage import require, stand_in
from moepad.shared.layers import FUSED_MOE


@stand_in(labels.CUTLASS)
def cutlass_fused_moe(
    *, input: Any, token_selected_experts: Any, token_final_scales: Any, fc1_expert_weights: Any,
    fc2_expert_weights: Any, output: Any, ep_rank: int, quant_scales: Any, activation_type: Any,
    **_: Any,
) -> None:  # fmt: skip
    """Like the real one it gets no map, and takes every rank to hold as many experts as its own."""
    require(not quant_scales, "the stand-in takes only unquantised experts")
    require(activation_type.name == "Swiglu", "the stand-in has only SiLU")

    def expert(index: int, x: Any) -> Any:
        up, gate = functional.linear(x, fc1_expert_weights[index].float()).chunk(2, -1)
        return functional.linear(swiglu(gate, up), fc2_expert_weights[index].float())

    count = len(fc1_expert_weights)
    ids = token_selected_experts - ep_rank * count
    output.copy_(mix(input.float(), ids, token_final_scales, count, expert, output.shape[1]))


def install() -> None:
    module = import_module(f"{FUSED_MOE}.experts.flashinfer_cutlass_moe")
    vars(module)["flashinfer_cutlass_fused_moe"] = cutlass_fused_moe
