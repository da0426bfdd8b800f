"""pad-mamba-heads: add whole groups of zero heads to Mamba and Gated DeltaNet layers."""

from functools import partial

from moepad.load_fix.reshard import adapters, head_counts, heads, kv_transfer, saved_shards
from moepad.shared.fix import Fix
from moepad.shared.plan import PAD_MAMBA_HEADS
from moepad.shared.signs import ModelPart, Sign, cut_in

FIX = Fix(
    id=PAD_MAMBA_HEADS,
    symptom="TP does not divide the heads or groups of Mamba or Gated DeltaNet "
    "layers: `Tensor parallel world size must divide num heads`, or `is not divisible by`",
    upstream="https://github.com/vllm-project/vllm/issues/5367",
    retirement="vLLM takes a TP size that does not divide those heads and groups",
    signs=(
        *cut_in(ModelPart.MAMBA),
        Sign("Tensor parallel world size must divide num heads"),
        Sign("If tensor parallel world size does not divide num_groups"),
        Sign("RefusedError: moepad: pad-mamba-heads: "),
    ),
    patches=(*head_counts.PATCHES, *adapters.PATCHES, *kv_transfer.PATCHES, *saved_shards.PATCHES),
    faults=partial(heads.faults, PAD_MAMBA_HEADS),
    steps=heads.STEPS,
)
