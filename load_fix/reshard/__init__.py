"""The resharder, which `split-quant-group` and `align-shards` share. It applies a plan.

vLLM builds a wider layer, and each tensor is widened on its way to vLLM's own loader. To vLLM that
is only a wider checkpoint, so every load path that is right for stock is right here.
"""

from moepad.load_fix.lora_columns import lora_patches
from moepad.load_fix.reshard import experts, saved_shards, updates
from moepad.shared.protocols import LoraLayer
from moepad.shared.state import state_of


def _resharded_by(adapted: LoraLayer) -> str:
    return state_of(adapted.moe_config).resharded_by


PATCHES = (*experts.PATCHES, *saved_shards.PATCHES, *updates.PATCHES, *lora_patches(_resharded_by))
