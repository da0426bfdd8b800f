"""Llama-4 permutes the checkpoint's q and k head by head, with the config's numbers of heads.

Where a padded number divides the rows too, the output is wrong with no error. Its EAGLE draft
inherits the method.
"""

from moepad.load_fix.reshard.own_code import with_checkpoints_heads
from moepad.shared.fix import Patch

PATCHES = (
    Patch(
        "vllm.model_executor.models.llama4",
        "Llama4ForCausalLM.permute_qk_weight_for_rotary",
        with_checkpoints_heads,
        ("self",),
    ),
)
