"""Has vLLM's LoRA manager take a rank's experts from where its base weights have them."""

from typing import Any

from moepad.load_fix.pad_experts.held import TimesItsShare, held_experts, in_words
from moepad.shared import fix_log
from moepad.shared.expert_shares import PAD_EXPERTS
from moepad.shared.fix import Function, Patch


def _wrap_ep_rank(original: Function) -> Function:
    """It is read when an adapter is loaded, not for each token."""

    def ep_rank(adapted: Any) -> Any:
        config = adapted.moe_config
        if config.num_experts % config.ep_size == 0:
            return original(adapted)
        held = held_experts(adapted.base_layer.routed_experts)
        effect = f"LoRA adapters are sliced at {in_words(held)}, like the base weights"
        fix_log.took_effect(PAD_EXPERTS, id(config), effect)
        return TimesItsShare(held)

    return ep_rank


PATCHES = (
    Patch("vllm.lora.layers.fused_moe", "FusedMoEWithLoRA.ep_rank", _wrap_ep_rank, ("self",)),
)
