"""The layers around a model's routed experts, from its config."""

from typing import NamedTuple

from moepad.preflight.inputs.fields import items, number, section, word
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.own_layers import OwnLayers, read_own_layers
from moepad.preflight.text import plain
from moepad.shared.architectures import OUTPUTS, PADDED, SIZES, Architecture, read_heads
from moepad.shared.errors import BadInputError
from moepad.shared.head_plan import Heads, Mixer
from moepad.shared.linear_formats import (
    UNQUANTISED,
    LinearFormat,
    LinearPart,
    linear_format,
    mean_bits,
)
from moepad.shared.pipeline_stages import sharing_layers

_HEAD_SIZES = (
    (("qwen3_next", "qwen3_5", "gemma4"), 256),
    (("qwen3_moe", "glm4_moe", "minimax_m2", "minimax_m3", "nemotron_h", "llama4"), 128),
    (("gpt_oss",), 64),
)
"""By model type, for a config that has lost its `head_dim`: that of every published checkpoint."""
_DENSE_SIZES = ("dense_intermediate_size", "intermediate_size_mlp", "ffn_hidden_size")


class Mlp(NamedTuple):
    size: int = 0
    layers: int = 0
    format: LinearFormat = UNQUANTISED


class Around(NamedTuple):
    """A size is 0 where the config does not say."""

    architecture: str = ""
    padded: Architecture | None = None
    """If its heads may be padded."""
    hidden: int = 0
    vocab: int = 0
    tied: bool = False
    heads: tuple[tuple[Heads, int], ...] = ()
    """Each kind, and how many layers have it."""
    latent: tuple[int, int, int] = (0, 0, 0)
    """MLA's ranks for the queries and for the keys and values, and its rotary size."""
    dense: Mlp = Mlp()
    shared: Mlp = Mlp()
    tower: tuple[str, tuple[tuple[str, int], ...]] = ("", ())
    """The model type, and the sizes of its vision tower."""
    layers: int = 0
    own: OwnLayers = OwnLayers()
    sharing_topk: frozenset[int] = frozenset()
    """The layers of sparse attention that have no indexer of their own."""

    def quantised_at_load(self, quantization: str) -> "Around":
        """The same, with the groups that quantising at load gives the heads' projections. They
        weigh what they did."""
        format = linear_format({}, {}, LinearPart(""), quantization)._replace(bits=UNQUANTISED.bits)
        heads = tuple((kind._replace(format=format), layers) for kind, layers in self.heads)
        return self._replace(heads=heads)


def _architecture(outer: Json, text: Json) -> tuple[str, Architecture | None]:
    types = (word(outer, "model_type"), word(text, "model_type"))
    by_type = (name for name, each in PADDED.items() if types[0] in each.model_types.split())
    unlisted = "KimiK3ForConditionalGeneration" if types[0] == "kimi_k3" else types[0]
    name = str(next(iter(items(outer, "architectures")), None) or next(by_type, unlisted))
    return plain(name), PADDED.get(name)


def _layer_counts(text: Json, layers: int) -> dict[str, int]:
    """How many layers there are of each kind, in a model whose layers are not all alike."""
    pattern, kinds = word(text, "hybrid_override_pattern"), items(text, "layers_block_type")
    if pattern or kinds:
        marks = {"state": "m mamba linear_attention", "full": "* attention full_attention"}
        marks["dense"] = "- mlp"
        return {name: sum(map(list(pattern or kinds).count, marks[name].split())) for name in marks}
    every = number(text, "full_attention_interval", default=4)
    names = ("full_attention", "indexed_attention", "deepseek_sparse_attention")
    full = sum(map(items(text, "layer_types").count, names)) or layers // every
    return {"state": layers - full, "full": full}


def _heads(
    known: Architecture | None, outer: Json, text: Json, layers: int
) -> tuple[tuple[Heads, int], ...]:
    unrotated = ("qk_rope_head_dim", "head_dim") if known and known.mla else ()  # 0 in GLM-5.3
    for key in SIZES:
        number(text, key, default=0, least=int(known is not None and key not in unrotated))
    known = known or Architecture("", "", mla=bool(text.get("kv_lora_rank")))
    usual = next((size for start, size in _HEAD_SIZES if known.model_types.startswith(start)), None)
    try:
        kinds = read_heads(known, outer, {**text, "head_dim": text.get("head_dim") or usual})
    except (LookupError, TypeError, AttributeError, ArithmeticError):
        return ()
    if uneven := next((x for x in kinds if known.name and x.heads % x.groups), None):
        name = uneven.mixer.value
        raise BadInputError(f"{uneven.heads} {name} heads do not make {uneven.groups} equal groups")
    counts, numbers = _layer_counts(text, layers), [layers]
    if kinds[-1].mixer is Mixer.GLOBAL_ATTENTION:
        numbers = [layers - counts["full"], counts["full"]]
    elif kinds[-1].mixer is Mixer.SLIDING_ATTENTION:
        marks = (items(text, "hybrid_layer_pattern") or items(text, "layer_types"))[:layers]
        sliding = marks.count(1) + marks.count("sliding_attention")
        numbers = [layers - sliding, sliding]
    elif kinds[-1].mixer.has_state:
        numbers = [counts["full"], counts["state"]]
    found = []
    for kind, count in zip(kinds, numbers, strict=True):
        format = kind.format._replace(bits=mean_bits(outer, text, OUTPUTS[kind.mixer], count))
        found.append((kind._replace(format=format), count))
    return tuple(found)


def _mlp(outer: Json, text: Json, part: LinearPart, size: int, layers: int) -> Mlp:
    format = linear_format(outer, text, part)._replace(bits=mean_bits(outer, text, part, layers))
    return Mlp(size if layers else 0, layers, format)


def _sharing_topk(text: Json, layers: int) -> frozenset[int]:
    for key in ("index_topk_freq", "index_skip_topk_offset"):
        number(text, key, default=0, least=0)
    items(text, "indexer_types")
    if not isinstance(text.get("index_topk_pattern"), str):
        items(text, "index_topk_pattern")
    return sharing_layers(text, layers)


def read_around(outer: Json, text: Json, layers: int, moe_layers: int, shared: int) -> Around:
    name, known = _architecture(outer, text)
    dense_layers = _layer_counts(text, layers).get("dense", layers - moe_layers)
    if text.get("enable_moe_block"):  # Gemma-4 has an MLP beside the experts of every layer
        dense_layers = layers
    sizes = (*_DENSE_SIZES, "intermediate_size")
    size = 0 if isinstance(text.get(sizes[-1]), list) else number(text, *sizes, default=0, least=0)
    dense = LinearPart("mlp mixer feed_forward down_proj", range(dense_layers))
    expert = LinearPart("mlp mixer moe block_sparse_moe feed_forward shared_experts down_proj")
    tower = tuple((k, v) for k, v in section(outer, "vision_config").items() if type(v) is int)
    latent = ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim")
    queries, keys, rotary = (number(text, key, default=0, least=0) for key in latent)
    return Around(
        name,
        known,
        number(text, "hidden_size", default=0),
        number(text, "vocab_size", default=0),
        bool(outer.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
        _heads(known, outer, text, layers),
        (queries, keys, rotary),
        _mlp(outer, text, dense, size, dense_layers),
        _mlp(outer, text, expert, shared, moe_layers),
        (word(outer, "model_type"), tower),
        layers,
        read_own_layers(outer, text, moe_layers),
        _sharing_topk(text, layers),
    )
