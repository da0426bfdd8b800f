"""The architectures whose heads may be padded, and the heads that a config describes."""

from typing import NamedTuple

from moepad.shared.attention_kinds import attention_kinds
from moepad.shared.head_plan import Heads, Mixer
from moepad.shared.linear_formats import Config, LinearFormat, LinearPart, linear_format


class Architecture(NamedTuple):
    name: str
    model_types: str
    mla: bool = False
    replicates_kv: bool = True
    """Whether vLLM's own code for it runs with more ranks than KV heads."""
    state: Mixer | None = None
    """Its layers that keep a state in place of a KV cache."""
    dense: bool = False
    """Whether it has no MoE layers."""
    mtp: str = ""
    """The architecture of its MTP draft, which has layers like its own."""
    dspark: str = ""
    """Likewise, of the DSpark draft in its checkpoint."""
    output_groups: bool = False
    """Whether its heads reach the output projection in `o_groups` groups."""


# Wrong padding is silent. So an entry needs a whole engine that has passed `moepad prove`'s proof:
# tests/load_fix/test_architectures.py and test_drafts.py run one for each.
PADDED = {
    "GraniteMoeForCausalLM": Architecture("Granite MoE", "granitemoe"),
    "MixtralForCausalLM": Architecture("Mixtral", "mixtral"),
    "Qwen2MoeForCausalLM": Architecture("Qwen1.5-MoE and Qwen2-MoE", "qwen2_moe"),
    "Qwen3MoeForCausalLM": Architecture("Qwen3-MoE", "qwen3_moe"),
    "Qwen3NextForCausalLM": Architecture(
        "Qwen3-Next", "qwen3_next", state=Mixer.GATED_DELTA_NET, mtp="Qwen3NextMTP"
    ),
    "Qwen3_5MoeForConditionalGeneration": Architecture(
        "Qwen3.5-MoE", "qwen3_5_moe", state=Mixer.GATED_DELTA_NET, mtp="Qwen3_5MoeMTP"
    ),
    "Glm4MoeForCausalLM": Architecture("GLM-4.5 to 4.7", "glm4_moe", mtp="Glm4MoeMTPModel"),
    "Glm4MoeLiteForCausalLM": Architecture(
        "GLM-4.7-Flash", "glm4_moe_lite", mla=True, mtp="Glm4MoeLiteMTPModel"
    ),
    "GptOssForCausalLM": Architecture("gpt-oss", "gpt_oss", replicates_kv=False),
    "DeepseekV2ForCausalLM": Architecture("DeepSeek-V2", "deepseek_v2", mla=True),
    "DeepseekV3ForCausalLM": Architecture(
        "DeepSeek-V3 and Kimi-K2", "deepseek_v3 kimi_k2", mla=True, mtp="DeepSeekMTPModel"
    ),
    "DeepseekV32ForCausalLM": Architecture(
        "DeepSeek-V3.2", "deepseek_v32", mla=True, mtp="DeepseekV32MTPModel"
    ),
    "GlmMoeDsaForCausalLM": Architecture(
        "GLM-5 to 5.2", "glm_moe_dsa", mla=True, mtp="DeepseekV32MTPModel"
    ),
    "Glm5NextForConditionalGeneration": Architecture(
        "GLM-5.3-Flash", "glm5_next", mla=True, state=Mixer.KDA, mtp="Glm5NextMTPModel"
    ),
    "KimiK25ForConditionalGeneration": Architecture("Kimi-K2.5", "kimi_k25", mla=True),
    **dict.fromkeys(
        ("DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration"),
        Architecture(
            "DeepSeek-V4",
            "deepseek_v4",
            mtp="DeepSeekV4MTPModel",
            dspark="DSparkDraftModel",
            output_groups=True,
        ),
    ),
    "DeepseekV41ForCausalLM": Architecture(
        "DeepSeek-V4.1", "deepseek_v41", dspark="DSparkV41DraftModel", output_groups=True
    ),
    "MiniMaxM2ForCausalLM": Architecture("MiniMax-M2", "minimax_m2"),
    **dict.fromkeys(
        ("MiniMaxM3SparseForConditionalGeneration", "MiniMaxM3SparseForCausalLM"),
        Architecture("MiniMax-M3", "minimax_m3_vl", mtp="MiniMaxM3MTP"),
    ),
    "NemotronHForCausalLM": Architecture(
        "Nemotron-H", "nemotron_h", state=Mixer.MAMBA, mtp="NemotronHMTPModel"
    ),
    "Gemma4ForConditionalGeneration": Architecture("Gemma-4", "gemma4", mtp="Gemma4MTPModel"),
    "Llama4ForCausalLM": Architecture("Llama-4", "llama4_text"),
    "Llama4ForConditionalGeneration": Architecture("Llama-4", "llama4"),
    "Step3p5ForCausalLM": Architecture("Step-3.5", "step3p5", mtp="Step3p5MTP"),
    "Step3p7ForConditionalGeneration": Architecture("Step-3.7", "step3p7", mtp="Step3p5MTP"),
    "MiMoV2FlashForCausalLM": Architecture("MiMo-V2", "mimo_v2_flash", mtp="MiMoV2MTPModel"),
    "MiMoV2ForCausalLM": Architecture("MiMo-V2.5", "mimo_v2", mtp="MiMoV2MTPModel"),
    "MiMoV2OmniForCausalLM": Architecture("MiMo-V2.5", "mimo_v2", mtp="MiMoV2OmniMTPModel"),
    "Qwen3VLMoeForConditionalGeneration": Architecture("Qwen3-VL-MoE", "qwen3_vl_moe"),
    "Glm4vMoeForConditionalGeneration": Architecture("GLM-4.5V", "glm4v_moe"),
    "Qwen3_5MoeForCausalLM": Architecture(
        "Qwen3.8-2.4T", "qwen3_5_moe_text", state=Mixer.GATED_DELTA_NET, mtp="Qwen3_5MoeMTP"
    ),
    "Qwen4ExpForConditionalGeneration": Architecture(
        "Qwen3.8-Flash-Next", "qwen4_exp", state=Mixer.GATED_DELTA_NET, mtp="Qwen4ExpMTP"
    ),
    "LlamaForCausalLM": Architecture("Llama", "llama", dense=True),
    "MistralForCausalLM": Architecture("Mistral", "mistral", dense=True),
    "Qwen2ForCausalLM": Architecture("Qwen2", "qwen2", dense=True),
    "Qwen3ForCausalLM": Architecture("Qwen3", "qwen3", dense=True),
    "Qwen3_5ForConditionalGeneration": Architecture(
        "Qwen3.5", "qwen3_5", state=Mixer.GATED_DELTA_NET, dense=True, mtp="Qwen3_5MTP"
    ),
    "GemmaForCausalLM": Architecture("Gemma", "gemma", dense=True),
    "Gemma2ForCausalLM": Architecture("Gemma-2", "gemma2", dense=True),
    "Gemma3ForCausalLM": Architecture("Gemma-3", "gemma3_text", dense=True),
    "Gemma3ForConditionalGeneration": Architecture("Gemma-3", "gemma3", dense=True),
}
# The same holds for a draft, whose logits must have matched TP1's in tests/load_fix/test_drafts.py.
DRAFTS = {
    **{each.mtp: each for each in PADDED.values() if each.mtp},
    **{each.dspark: each for each in PADDED.values() if each.dspark},
    **dict.fromkeys(
        (
            *("EagleLlamaForCausalLM", "Eagle3LlamaForCausalLM", "LlamaForCausalLMEagle3"),
            "Eagle3MiniMaxM2ForCausalLM",
        ),
        PADDED["LlamaForCausalLM"],
    ),
    "EagleLlama4ForCausalLM": PADDED["Llama4ForCausalLM"],
    "Eagle3Qwen3vlForCausalLM": PADDED["LlamaForCausalLM"],
    **dict.fromkeys(
        ("Eagle3Qwen3ForCausalLM", "Qwen3DSparkModel", "DFlashDraftModel"),
        PADDED["Qwen3ForCausalLM"],
    ),
    **dict.fromkeys(
        ("Eagle3DeepseekV2ForCausalLM", "Eagle3DeepseekV3ForCausalLM"),
        PADDED["DeepseekV3ForCausalLM"],
    ),
}
"""By the name of a draft's architecture, the one whose heads it has."""
ANY_HIDDEN_SIZE = (*PADDED, *DRAFTS, "KimiK3ForConditionalGeneration")
"""Those that are right at a TP size which does not divide their hidden size. Kimi-K3 is, with
`latent-moe-tail`."""
COVERED = (
    *(name for name, each in PADDED.items() if not each.dense),
    "KimiK3ForConditionalGeneration",
)
"""The MoE models whose every layer `check` has rules for. The sweep compares them with vLLM's."""
CHECKED_LOADERS = (*PADDED, *COVERED)
"""Those whose weight loader is known to put each rank's share into padded tensors."""
UNTIL_PROVED = ", until `moepad prove` has passed with these flags on the server's install"
"""Ends what `check` and `explain` say of an architecture that is on no list."""
ALWAYS_FUSED_HIDDEN = (512, 1024, 2048, 4096)
"""The hidden sizes at which vLLM fuses norms with an AITER all-reduce that has disabled itself. At
any other it takes that all-reduce for an old one, and stands down."""
SOFTPLUS_ROUTER_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 320, 384, 448, 512, 576)
"""The numbers of experts that vLLM has compiled DeepSeek-V4's router for."""
REPLICATED_TOWERS = (
    *("qwen3_5_moe", "qwen3_5", "qwen3_vl_moe", "glm4v_moe", "gemma3"),
    *("minimax_m3_vl", "glm5_next", "llama4", "step3p7", "mimo_v2", "qwen4_exp"),
)
"""By `model_type`: vLLM cuts their vision towers by TP, or on request gives each rank the whole."""

COUNTS = {
    Mixer.ATTENTION: ("num_key_value_heads", "num_attention_heads"),
    Mixer.GLOBAL_ATTENTION: ("num_global_key_value_heads", "num_attention_heads"),
    Mixer.SLIDING_ATTENTION: ("swa_num_key_value_heads", "swa_num_attention_heads"),
    Mixer.MLA: ("num_key_value_heads", "num_attention_heads"),
    Mixer.GROUPED_MLA: ("o_groups", "num_attention_heads"),
    Mixer.GATED_DELTA_NET: ("linear_num_key_heads", "linear_num_value_heads"),
    Mixer.MAMBA: ("n_groups", "mamba_num_heads"),
    Mixer.KDA: ("linear_num_heads", "linear_num_heads"),
}
"""The config's keys for the groups, and for the heads."""
_DEFAULTS = {
    **dict.fromkeys(("qk_nope_head_dim", "v_head_dim", "ssm_state_size"), 128),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
    **dict.fromkeys(("qk_rope_head_dim", "mamba_head_dim"), 64),
}
"""Transformers' own, for a config that leaves them out."""
SIZES = (*_DEFAULTS, *(key for keys in COUNTS.values() for key in keys), "head_dim")
_O_PROJ = LinearPart("self_attn attn mixer o_proj")
_OUT_PROJ = LinearPart("linear_attn attn mixer out_proj")
OUTPUTS = {mixer: _OUT_PROJ if mixer.has_state else _O_PROJ for mixer in Mixer}
_GATES = LinearPart("linear_attn attn in_proj_ba")


def _kda_heads(text: Config, format: LinearFormat) -> Heads:
    """Transformers reads the checkpoint's `linear_attn_config` into keys of its own."""
    own = text.get("linear_attn_config") or {}
    count = own.get("num_heads") or text["linear_num_heads"]
    size = own.get("head_dim") or text["linear_head_dim"]
    return Heads(Mixer.KDA, count, count, size, size, size, format)


def read_heads(known: Architecture, outer: Config, text: Config, at_load: str = "") -> list[Heads]:
    """One entry for each kind of layer. Raises KeyError if the config lacks a size."""
    text = _DEFAULTS | {key: value for key, value in text.items() if value is not None}
    count, format = text["num_attention_heads"], linear_format(outer, text, _O_PROJ, at_load)
    if known.output_groups:
        groups, rows = text["o_groups"], text["o_lora_rank"]
        columns = groups * rows // count
        return [Heads(Mixer.GROUPED_MLA, groups, count, columns, text["head_dim"], rows, format)]
    if known.mla:
        queries = text["qk_nope_head_dim"] + text["qk_rope_head_dim"]
        keys = text["qk_nope_head_dim"] + text["v_head_dim"]
        mla = Heads(Mixer.MLA, count, count, text["v_head_dim"], queries, keys, format)
        return [mla, _kda_heads(text, format)] if known.state is Mixer.KDA else [mla]
    size = text.get("head_dim") or text["hidden_size"] // count
    groups = text.get("num_key_value_heads") or text.get("num_attention_groups") or count
    usual = Heads(Mixer.ATTENTION, groups, count, size, size, size, format, known.replicates_kv)
    found = attention_kinds(text, usual, known.model_types == "gemma4")
    if known.state:
        groups, count = (text[key] for key in COUNTS[known.state])
        format = linear_format(outer, text, _OUT_PROJ, at_load)
        if known.state is Mixer.MAMBA:
            size, keys = text["mamba_head_dim"], text["ssm_state_size"]
        else:
            size, keys = text["linear_value_head_dim"], text["linear_key_head_dim"]
        # A head's gates are one row each, and integer formats pack rows in eights.
        packed = 1 < linear_format(outer, text, _GATES, at_load).rows <= 16
        found.append(Heads(known.state, groups, count, size, 1 if packed else size, keys, format))
    return found


def unlisted(name: str, text: Config) -> Architecture:
    """What a language model's config suggests of an architecture that is on no list."""
    states = (each for each in Mixer if each.has_state and text.get(COUNTS[each][1]))
    return Architecture(name, "", mla=bool(text.get("kv_lora_rank")), state=next(states, None))


def hidden_size_misfit(architecture: str, hidden: int, ranks: int) -> str:
    """Why no layer of the model may be padded for so many TP ranks. Empty if they may."""
    if hidden % ranks == 0 or architecture in ANY_HIDDEN_SIZE:
        return ""
    return (
        f"{ranks} TP ranks do not divide the hidden size of {hidden}, and {architecture} has not "
        "been shown to be right then"
    )


def aiter_all_reduce_is_off(ranks: int, gpus_on_a_node: int) -> bool:
    """Whether it disables itself on so many TP ranks."""
    return ranks not in (1, 2, 4, 6, 8) or ranks > max(gpus_on_a_node, 1)


def tower_misfit(outer: Config, ranks: int, kimi_copes: bool = True) -> str:
    """Why vLLM cannot cut the model's vision tower, if it cannot and can replicate it. From 0.26,
    it replicates Kimi-K2.5's by itself."""
    known = (*REPLICATED_TOWERS, *(["kimi_k25"] if not kimi_copes else []))
    tower = outer.get("vision_config") if outer.get("model_type") in known else None
    keys = ("num_heads", "num_attention_heads", "vt_num_attention_heads", "heads")
    heads = ((key, "heads") for key in keys)
    for key, words in (*heads, ("intermediate_size", "MLP columns")):
        if isinstance(tower, dict) and isinstance(size := tower.get(key), int) and size % ranks:
            return f"the vision tower's {size} {words} do not divide among {ranks} TP ranks"
    return ""
