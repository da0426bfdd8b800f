"""How a config spells the heads of a second kind of attention layer, to read and to rewrite.

In Gemma-4 the second kind is the full-attention layers. In Step-3.5 and MiMo-V2 it is those with a
sliding window. The config's usual keys describe the other layers.
"""

from typing import Any

from moepad.shared.head_plan import HeadPlan, Heads, Mixer
from moepad.shared.linear_formats import Config

_STEPS_TABLE = "attention_other_setting"
_OTHER_SPELLINGS = {
    Mixer.ATTENTION: ("num_attention_groups", ""),
    Mixer.SLIDING_ATTENTION: ("", "num_sliding_attention_heads"),
}
"""Step-3.5's keys for the groups and for the heads. Which it has depends on the config's class."""


def _gemma(text: Config, usual: Heads) -> list[Heads]:
    if own := [*(text.get("per_layer_config") or {}).values()]:
        groups = own[0].get("num_key_value_heads", usual.groups)
        size = own[0].get("head_dim", usual.columns)
    elif "global_head_dim" in text:
        fewer = text.get("attention_k_eq_v") and text.get("num_global_key_value_heads")
        groups, size = fewer or usual.groups, text["global_head_dim"]
    else:
        return [usual]
    full = Heads(Mixer.GLOBAL_ATTENTION, groups, usual.heads, size, size, size, usual.format, True)
    return [usual, full]


def _step(text: Config, usual: Heads) -> list[Heads]:
    own = text.get(_STEPS_TABLE) or {}
    count = text.get("num_sliding_attention_heads") or own.get("num_attention_heads", usual.heads)
    groups, size = own.get("num_attention_groups", usual.groups), own.get("head_dim", usual.columns)
    sliding = Heads(Mixer.SLIDING_ATTENTION, groups, count, size, size, size, usual.format, True)
    return [usual, sliding]


def _mimo(text: Config, usual: Heads) -> list[Heads]:
    """Its values are narrower than its keys. Both kinds were quantised in as many chunks as the
    full-attention layers have KV heads, and within a chunk, keys and values may share scales."""

    def kind(mixer: Mixer, start: str) -> Heads:
        groups, count = text[f"{start}num_key_value_heads"], text[f"{start}num_attention_heads"]
        size = text[f"{start}head_dim"]
        values = text.get(f"{start}v_head_dim") or size
        return Heads(mixer, groups, count, values, size, values, usual.format, True, usual.groups)

    return [kind(Mixer.ATTENTION, ""), kind(Mixer.SLIDING_ATTENTION, "swa_")]


def attention_kinds(text: Config, usual: Heads, is_gemma: bool) -> list[Heads]:
    """One kind or two. `usual` is what the config's usual keys describe."""
    if is_gemma:
        return _gemma(text, usual)
    if text.get("swa_num_key_value_heads") and "hybrid_layer_pattern" in text:
        return _mimo(text, usual)
    if text.get(_STEPS_TABLE) or text.get("num_sliding_attention_heads"):
        return _step(text, usual)
    return [usual]


def padded_keys(text: Config, plan: HeadPlan, keys: tuple[str, str]) -> dict[str, Any]:
    """What a plan changes in the config, in each spelling that it has. `keys` are the usual ones
    for its groups and for its heads."""
    groups, heads = plan.padded
    changes: dict[str, Any] = dict(zip(keys, plan.padded, strict=True))
    if plan.mixer is Mixer.SLIDING_ATTENTION and keys[0] not in text:
        changes = {}  # they are MiMo-V2's
    others = zip(_OTHER_SPELLINGS.get(plan.mixer, ()), plan.padded, strict=False)
    changes |= {key: count for key, count in others if text.get(key)}
    if plan.mixer is Mixer.SLIDING_ATTENTION and (own := text.get(_STEPS_TABLE)):
        changes[_STEPS_TABLE] = own | {"num_attention_groups": groups, "num_attention_heads": heads}
    in_each_layer = {
        Mixer.GLOBAL_ATTENTION: {"num_key_value_heads": groups},
        Mixer.SLIDING_ATTENTION: {"num_attention_heads": heads},
    }
    # Transformers' newer spelling, which lists the layers of the second kind.
    if plan.mixer in in_each_layer and (layers := text.get("per_layer_config")):
        changes["per_layer_config"] = {n: layers[n] | in_each_layer[plan.mixer] for n in layers}
        changes.pop(keys[0], None)
    return changes
