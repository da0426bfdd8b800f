"""align-shards: give each rank whole groups, then zeros up to what its kernel takes."""

from functools import partial

from moepad.load_fix import reshard
from moepad.load_fix.reshard import dense, faults, hidden_size
from moepad.shared.fix import Fix
from moepad.shared.plan import ALIGN_SHARDS
from moepad.shared.signs import IN_MOE, Sign, differ_by_a_factor

FIX = Fix(
    id=ALIGN_SHARDS,
    symptom="a rank's share does not suit the format or the kernel: `not divisible by weight "
    "quantization block_n`, `Intermediate size padding for w1 and w3`, `Invalid thread config`, "
    "`device_gemm ... does not support`, or wrong text with no error",
    upstream="https://github.com/vllm-project/vllm/issues/54178",
    retirement="vLLM itself shards every format on group boundaries, and pads to every kernel's "
    "tiles",
    signs=(
        Sign("assert self.intermediate_size % tp_size", after=IN_MOE),
        Sign("assert group_size >= 32", after=IN_MOE),
        Sign("MoE requires intermediate_size_per_partition divisible by"),
        Sign("WNA16 MoE with static group scales requires"),
        Sign("Marlin not supported for this layer", "WNA16 MoE backend"),
        Sign("to view Byte as Int", r"self\.stride", after=IN_MOE),
        Sign("Block-aligned FP8 TP sharding requires"),
        Sign(
            "must match the size of tensor b",
            after=r"in _load_(w13|w2|model_weight_or_group)",
            unless=differ_by_a_factor,
        ),
        Sign("RefusedError: moepad: align-shards: "),
    ),
    patches=(*reshard.PATCHES, *dense.PATCHES),
    faults=partial(faults.of_experts, ALIGN_SHARDS),
    steps=(dense.STEP, hidden_size.STEP),
)
