"""split-quant-group: shard FP4 experts between their groups, where vLLM's padding has the room."""

from functools import partial

from moepad.load_fix import reshard
from moepad.load_fix.reshard import faults
from moepad.shared.fix import Fix
from moepad.shared.plan import SPLIT_QUANT_GROUP
from moepad.shared.signs import IN_MOE, Sign

FIX = Fix(
    id=SPLIT_QUANT_GROUP,
    symptom="MXFP4 or NVFP4 experts give wrong output with no error, or crash after loading, when "
    "a rank's shard is no whole number of quantisation groups",
    upstream="https://github.com/vllm-project/vllm/issues/49949",
    retirement="vLLM shards FP4 experts on group boundaries, or refuses such a layout itself",
    signs=(
        Sign("is not divisible by b_scales.size(1)", after=IN_MOE),
        Sign("is not divisible by block_size=16", after=IN_MOE),
        Sign("to view Byte as Int", r"self\.size", after=IN_MOE),
        Sign("RefusedError: moepad: split-quant-group: "),
    ),
    patches=reshard.PATCHES,
    faults=partial(faults.of_experts, SPLIT_QUANT_GROUP),
)
