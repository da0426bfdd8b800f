"""lora-slice: slice a MoE LoRA adapter where the base weights were sliced."""

from moepad.load_fix.lora_columns import lora_patches
from moepad.shared.fix import Fix
from moepad.shared.layers import TRACK_STREAMED_EXPERTS

_ID = "lora-slice"

FIX = Fix(
    id=_ID,
    symptom="a MoE LoRA adapter gives wrong output with no error under TP: it is sliced at other "
    "columns than the base weights",
    upstream="https://github.com/vllm-project/vllm/blob/main/vllm/lora/layers/fused_moe.py",
    retirement="vLLM slices and pads every adapter like its base weights, at every TP size",
    patches=(*lora_patches(lambda _: _ID), TRACK_STREAMED_EXPERTS),
)
