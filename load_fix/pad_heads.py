"""pad-heads: add whole KV groups of zeros, until every TP rank has as many attention heads."""

from functools import partial

from moepad.load_fix.reshard import (
    adapters,
    head_counts,
    heads,
    kv_transfer,
    own_code,
    own_deepseek_v4,
    own_deepseek_v32,
    own_llama4,
    own_mimo,
    own_minimax_m3,
    own_qwen4,
    saved_shards,
    through_transformers,
)
from moepad.shared.fix import Fix
from moepad.shared.plan import PAD_HEADS
from moepad.shared.signs import ModelPart, Sign, cut_in

FIX = Fix(
    id=PAD_HEADS,
    symptom="TP does not fit the attention heads: `Total number of attention heads must "
    "be divisible by tensor parallel size`, or an assertion on its KV heads",
    upstream="https://github.com/vllm-project/vllm/issues/5367",
    retirement="vLLM takes a TP size that does not divide the heads",
    signs=(
        *cut_in(ModelPart.ATTENTION),
        Sign("must be divisible by tensor parallel size", "Total number of attention heads"),
        Sign("assert ", r"heads % \S{0,20}(tp|world)_size|(tp|world)_size % \S{0,40}heads"),
        Sign("RefusedError: moepad: pad-heads: "),
    ),
    patches=(
        *head_counts.PATCHES,
        *own_code.PATCHES,
        *own_minimax_m3.PATCHES,
        *own_deepseek_v32.PATCHES,
        *own_llama4.PATCHES,
        *own_mimo.PATCHES,
        *own_qwen4.PATCHES,
        *adapters.PATCHES,
        *kv_transfer.PATCHES,
        *through_transformers.PATCHES,
        *saved_shards.PATCHES,
    ),
    faults=partial(heads.faults, PAD_HEADS),
    steps=(*heads.STEPS, own_deepseek_v4.STEP, head_counts.EXPLAINING_STEP),
)
