"""lora-slice: slice a LoRA adapter where the base weights were sliced."""

import inspect
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from moepad.load_fix import lora_attention, lora_rows
from moepad.load_fix.lora_columns import DOWN, GATE_AND_UP, LORA, Slicer, is_misplaced, lora_patches
from moepad.shared.fix import Fault, Fix, ModelBuild
from moepad.shared.layers import TRACK_STREAMED_EXPERTS, live_columns
from moepad.shared.state import state_of

_ID = "lora-slice"


def _would_misplace(slicer: Slicer, build: ModelBuild, runner: Any) -> bool:
    """The adapters' layers are made only after the load, and change the kernel as they are. So
    vLLM's slicer is tried on one that has nothing but what it reads."""
    class_name, method = slicer.name.split(".")
    adapted = object.__new__(getattr(import_module(LORA), class_name))
    config = runner.routed_experts.moe_config
    vars(adapted).update(
        base_layer=runner, moe_config=config, tp_size=config.tp_size, tp_rank=config.tp_rank
    )
    vars(adapted)["_base_model"] = build.model_config.architecture
    stock = inspect.unwrap(getattr(type(adapted), method))
    return is_misplaced(slicer, adapted, lambda tensor: stock(adapted, **{slicer.tensor: tensor}))


def _faults(build: ModelBuild) -> Iterator[Fault]:
    if build.config.lora_config is None:
        return
    yield from lora_rows.faults(build)
    yield from lora_attention.faults(build)
    for runner in build.model.modules():
        layer: Any = getattr(runner, "routed_experts", None)
        if layer not in build.layers or state_of(config := layer.moe_config).resharded_by:
            continue
        columns, width = live_columns(config, layer), config.intermediate_size_per_partition
        if (columns.start, len(columns)) == (config.tp_rank * width, width):
            continue
        detail = "adapters are sliced at other columns than the weights"
        if _would_misplace(DOWN, build, runner):
            yield Fault(detail, "Add --enable-expert-parallel")
        elif config.is_act_and_mul and _would_misplace(GATE_AND_UP, build, runner):
            yield Fault(f"with gate and up in one matrix, {detail}", certain=False)


FIX = Fix(
    id=_ID,
    symptom="a LoRA adapter for the experts, or for Qwen3-Next's Gated DeltaNet layers, gives "
    "wrong output with no error under TP: it is sliced at other columns than the base weights. At "
    "any size, so does one for Gemma-4's k_proj or MLA's kv_b_proj, which is not applied in full",
    upstream="https://github.com/vllm-project/vllm/blob/main/vllm/lora/layers/fused_moe.py",
    retirement="vLLM slices, pads and applies every adapter like its base weights, at any TP size",
    faults=_faults,
    patches=(
        *lora_patches(lambda _: _ID),
        lora_rows.patch(_ID),
        lora_attention.patch(_ID),
        TRACK_STREAMED_EXPERTS,
    ),
)
