"""The layers that only some architectures have: what they weigh, and what TP must divide."""

from typing import NamedTuple

from moepad.preflight.inputs.fields import items, number, section, word
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.quant import quant_config
from moepad.shared.linear_formats import LinearPart, linear_format

_ATTENTION = LinearPart("self_attn attn o_proj")
_STATE_COUNTS = {
    "linear_num_key_heads": "Gated DeltaNet heads for the keys",
    "linear_num_value_heads": "Gated DeltaNet heads for the values",
    "mamba_num_heads": "Mamba heads",
    "mamba_n_heads": "Mamba heads",
}


class OwnLayers(NamedTuple):
    mixers: int = 0
    """The layers whose attention is counted here, and not by its heads."""
    cut_bits: float = 0
    whole_bits: float = 0
    """Of the weights that TP cuts, and of those that every rank holds."""
    counts: tuple[tuple[str, int], ...] = ()
    """The heads that TP must divide, beside the config's usual ones."""
    state_counts: tuple[tuple[str, int], ...] = ()
    """Likewise, in Gated DeltaNet and Mamba layers."""
    tower: int = 0
    whole_tower: int = 0
    """The vision tower's number of weights: those that TP may cut, and the others."""
    unruled: str = ""
    head_bits: float = 16


def _size(config: Json, *keys: str) -> int:
    return number(config, *keys, default=0, least=0)


def _deepseek_v4(text: Json, bits: float) -> OwnLayers:
    """Low-rank queries, one KV head, an output in groups, and compressors with indexers."""
    keys = ("hidden_size", "q_lora_rank", "o_lora_rank", "o_groups", "head_dim")
    hidden, queries, outputs, groups, size = (_size(text, key) for key in keys)
    layers, width = _size(text, "num_hidden_layers"), _size(text, "num_attention_heads") * size
    cut = width * (queries + outputs) + groups * outputs * hidden
    ratios, index = items(text, "compress_ratios")[:layers], _size(text, "index_head_dim")
    compressors = (
        2 * hidden * (size * sum(map(bool, ratios)) + (size + 2 * index) * ratios.count(4))
    )
    indexers = ratios.count(4) * queries * index * _size(text, "index_n_heads")
    whole = bits * (layers * hidden * (queries + size) + indexers) + 16 * compressors
    streams = _size(text, "hc_mult")
    whole += 32 * layers * 2 * (2 + streams) * streams**2 * hidden
    return OwnLayers(layers, bits * layers * cut, whole, (("groups of attention heads", groups),))


def _kimi_linear(text: Json, bits: float, moe_layers: int) -> OwnLayers:
    """Delta attention in most layers, gated MLA in the rest, and the experts' projections."""
    linear, hidden = section(text, "linear_attn_config"), _size(text, "hidden_size")
    heads, layers = _size(linear, "num_heads"), _size(text, "num_hidden_layers")
    own = sum(index in range(layers + 1) for index in items(linear, "kda_layers"))
    matrices = 4 + bool(linear.get("use_full_rank_gate"))
    cut = own * matrices * heads * _size(linear, "head_dim")
    if text.get("mla_use_output_gate"):
        cut += (layers - own) * _size(text, "num_attention_heads") * _size(text, "v_head_dim")
    whole = 2 * moe_layers * _size(text, "routed_expert_hidden_size")
    return OwnLayers(own, bits * hidden * cut, 16 * hidden * whole, (("delta heads", heads),))


def _qwen4(text: Json, bits: float) -> OwnLayers:
    """Its hyper-connections and the n-grams' projections. Their table is on the host by default."""
    hidden, streams = _size(text, "hidden_size"), _size(text, "hc_count") or 4
    mixers = 2 * _size(text, "num_hidden_layers") + 1
    mixing = mixers * 2 * streams * (_size(text, "hc_lowrank") or 320)
    ngrams = len(items(text, "ple_layer_ids")) * (_size(text, "ple_embed_dim") or hidden)
    return OwnLayers(whole_bits=hidden * (16 * mixing + bits * ngrams * (streams + 1)))


def _tower(tower: Json, model_type: str) -> tuple[int, int]:
    """The weights in its blocks, and those around them."""
    width = _size(tower, "hidden_size", "vt_hidden_size")
    inner = _size(tower, "intermediate_size", "vt_intermediate_size")
    depth = _size(tower, "depth", "num_hidden_layers", "vt_num_hidden_layers")
    out = _size(tower, "out_hidden_size", "text_hidden_size")
    if model_type == "kimi_k25":  # whose vt_num_hidden_layers vLLM does not read
        depth = number(tower, "num_hidden_layers", default=27)
    if model_type == "step3p7":  # whose MLP has 35 columns for every 6 of its width
        width, depth = width or _size(tower, "width"), depth or _size(tower, "layers")
        return depth * width * (4 * width + 2 * (inner or width * 35 // 6)), 0
    if model_type == "glm4v_moe":
        return depth * width * (4 * width + 3 * out), out * (4 * width + out + 3 * inner)
    if model_type == "glm5_next":
        merger = _size(tower, "projection_intermediate_size")
        return depth * width * (4 * width + 3 * inner), out * (4 * width + out + 3 * merger)
    if model_type == "gemma4":
        places = _size(tower, "position_embedding_size")
        return depth * width * (4 * width + 3 * inner), 2 * places * width
    mergers = 1 + len(items(tower, "deepstack_visual_indexes"))
    attention = _size(tower, "qkv_hidden_size") or width
    return depth * width * (4 * attention + 2 * inner), mergers * 4 * width * (4 * width + out)


def read_own_layers(outer: Json, text: Json, moe_layers: int) -> OwnLayers:
    own, bits = OwnLayers(), linear_format(outer, text, _ATTENTION).bits
    if text.get("o_groups"):
        own = _deepseek_v4(text, bits)
    elif "kda_layers" in section(text, "linear_attn_config") and "index_kpool" not in text:
        own = _kimi_linear(text, bits, moe_layers)
    elif word(outer, "model_type") == "qwen4_exp":
        own = _qwen4(text, bits)
    elif text.get("hidden_size_per_layer_input"):
        own = OwnLayers(unruled="the embeddings and gates that each layer has of its own")
    if text.get("engram_layer_ids"):
        own = own._replace(unruled="the Engram layers")
    by_layer = {n for n in items(text, "num_attention_heads_per_layer") if type(n) is int}
    own = own._replace(
        counts=(*own.counts, *(("attention heads of some layers", n) for n in sorted(by_layer))),
        state_counts=tuple((words, _size(text, key)) for key, words in _STATE_COUNTS.items()),
    )
    sizes = {k: v for k, v in section(outer, "vision_config").items() if type(v) in (int, list)}
    named = quant_config(outer, text)
    table = section(named, "quantized_layers")
    quantised = "lm_head" in table if table else named.get("lm_head") or named.get("quant_algo")
    head = linear_format(outer, text, LinearPart("lm_head")).bits if quantised else 16
    tower, merger = _tower(sizes, word(outer, "model_type"))
    if tower and word(outer, "model_type") == "minimax_m3_vl":  # a projector, and then a merger
        merger = _size(text, "hidden_size") * (
            _size(sizes, "hidden_size") + 6 * _size(text, "hidden_size")
        )
    if word(outer, "model_type").startswith("kimi"):  # whose projector TP does not cut
        return own._replace(tower=tower, whole_tower=merger, head_bits=head)
    return own._replace(tower=tower + merger, head_bits=head)
