"""Computes a layer from the tensors that vLLM loaded for it, in place of its kernels.

For the faults that lie wholly in loading: shards, gate/up padding, Marlin's scales and LoRA slices.
"""

from typing import Any

import torch

from moepad.harness.modes import Call, step
from moepad.harness.oracle import fp4, reference, weights
from moepad.harness.spec import Case
from moepad.matrix.standins import labels, marlin, trtllm_layout
from moepad.matrix.standins.usage import require, stand_in
from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.lora import adapt


def _matrix(case: Case, experts: Any, stem: str, index: int) -> torch.Tensor:
    spec = case.experts
    if spec.encoding.values == "int":
        return marlin.dense_integers(spec.encoding, experts, stem, index)
    if spec.quant == "bf16":
        if case.backend != "flashinfer_trtllm":
            plain: torch.Tensor = getattr(experts, f"{stem}_weight")[index].float()
            require(plain.shape[1] % 8 == 0, f"size {plain.shape[1]} must be divisible by 8")
            return plain
        columns = spec.hidden if stem == "w13" else experts.w2_weight[0].numel() // spec.hidden
        return trtllm_layout.dense_bf16(getattr(experts, f"{stem}_weight")[index], columns)
    codes, scales = (getattr(experts, f"{stem}_weight{s}")[index] for s in ("", "_scale"))
    if spec.quant == "nvfp4":
        unit = weights.unit_scale(spec.hidden if stem == "w13" else spec.intermediate)
        return trtllm_layout.dense(codes, scales, case.backend == "flashinfer_trtllm") * unit
    if spec.quant == "fp8":
        matrix: torch.Tensor = codes.float() * scales
        return matrix
    return fp4.dequantize(codes, fp4.from_e8m0(scales))


def _gate_and_up(case: Case, both: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Splits the rows into gate and up, as the backend's kernel pairs them."""
    first, second = both.chunk(2, 1)
    if case.experts.quant == "gpt-oss":
        return both[:, ::2], both[:, 1::2]
    by_backend = {
        "flashinfer_trtllm": (both[:, 1::2], both[:, ::2]),
        "flashinfer_cutlass": (second, first),
    }
    return by_backend.get(case.backend, (first, second))


def _places(case: Case, experts: Any) -> dict[int, int]:
    """Where the kernel looks for each expert that it takes to be on this rank."""
    if case.backend.startswith("flashinfer") and case.ep:
        share = experts.moe_config.num_local_experts
        first = experts.quant_method.moe_kernel.fused_experts.ep_rank * share
        return {first + place: place for place in range(share)}
    places = map(experts.expert_map_manager.map_global_to_local, range(case.experts.count))
    return {expert: place for expert, place in enumerate(places) if place >= 0}


@stand_in(labels.READ_BACK)
def read_back(case: Case, layer: CaseLayer) -> Call:
    from vllm.distributed import tensor_model_parallel_all_reduce

    spec, experts = case.experts, layer.experts
    adapted = adapt(case, layer) if case.lora else None

    def project(x: torch.Tensor, stem: str, index: int) -> torch.Tensor:
        matrix = _matrix(case, experts, stem, index)
        x = torch.nn.functional.pad(x, (0, matrix.shape[1] - x.shape[1]))
        y = x @ matrix.T
        if (bias := getattr(experts, f"{stem}_bias", None)) is not None:
            y += bias[index]
        if adapted:
            slices = (getattr(adapted, f"{stem}_lora_{side}_stacked") for side in "ab")
            pairs = zip(*slices, strict=True)
            y += torch.cat([x @ a[0, index].float().T @ b[0, index].float().T for a, b in pairs], 1)
        return y

    def call(states: torch.Tensor, logits: torch.Tensor, tokens: tuple[int, ...]) -> torch.Tensor:
        x, routing = states.float(), reference.route(spec, logits)
        total = torch.zeros_like(x)
        for expert, place in _places(case, experts).items():
            if expert < spec.count:
                inner = reference.activate(spec, *_gate_and_up(case, project(x, "w13", place)))
                total += routing[:, expert, None] * project(inner, "w2", place)[:, : spec.hidden]
        with step(layer, tokens):
            summed: torch.Tensor = tensor_model_parallel_all_reduce(total)
        return summed

    return call
