"""A model's routed experts, from its config."""

from typing import NamedTuple

from moepad.preflight.errors import NotModelledError
from moepad.preflight.inputs.around import Around, read_around
from moepad.preflight.inputs.families import FAMILIES, UNKNOWN, Family, family_of
from moepad.preflight.inputs.fields import first_key, items, number, section, whole, word
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.quant import (
    BF16,
    Quant,
    is_quantised,
    read_draft_quants,
    read_quants,
    shared_expert_block,
)
from moepad.preflight.inputs.routing import ROUTE_SCALES, read_routing
from moepad.preflight.names import Activation, Routing
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError

EXPERTS = ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
TOP_K = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_k",
    "moe_topk",
)
EXPERT_SIZES = (
    "expert_hidden_dim",
    "moe_intermediate_size",
    "expert_intermediate_size",
    "expert_ffn_hidden_size",
)
SHARED_SIZES = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "share_expert_dim",
)
_VARYING = ("num_attention_heads", "num_key_value_heads")
"""Some dense models have a list of these, with an entry for each layer."""
ACTIVATIONS = {
    "": Activation.SILU,
    "silu": Activation.SILU,
    "swiglu": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu2": Activation.RELU2,
    "situ": Activation.SITU,
}


class Model(NamedTuple):
    model_type: str
    family: Family
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    moe_layers: int
    heads: int
    """0 if the config does not say, as for `top_k` and `kv_heads`."""
    kv_heads: int
    activation: Activation
    routing: Routing
    scales_routes: bool
    clamped: bool
    rank_floor: int
    """Kimi-K3 widens its experts until each TP rank has this many columns."""
    quants: tuple[Quant, ...]
    shared_size: int
    """The intermediate size of the shared expert, a dense layer that only TP cuts; or 0."""
    shared_block: int
    quantised: bool = True
    """Whether the config speaks of quantisation at all."""
    half: bool = False
    """FP16, not BF16."""
    other_activations: tuple[Activation, ...] = ()
    """Those that only some layers have."""
    draft_quants: tuple[Quant, ...] | None = ()
    """Of the experts in its own MTP layers. None if they are not modelled."""
    other_sizes: tuple[int, ...] = ()
    """Intermediate sizes that only some experts have."""
    around: Around = Around()
    expert_groups: int = 1

    @property
    def gated(self) -> bool:
        return self.activation is not Activation.RELU2


def read_model(outer: Json, with_draft: bool = False) -> Model | None:
    """None for a model without MoE layers."""
    text = text_config(outer)
    types = (word(outer, "model_type"), word(text, "model_type"))
    family = family_of(types, [*items(outer, "architectures"), *items(text, "architectures")])
    if not _has_experts(text, family):
        return None
    if family.own_layer:
        raise NotModelledError(
            f"{family.name} runs its experts on kernels of its own, which are not modelled"
        )
    size_keys = (family.size_key,) if family.size_key else (*EXPERT_SIZES, "intermediate_size")
    text, other_sizes = _first_of_lists(text, family, size_keys)
    layers = _layer_count(text)
    moe_layers = _moe_layers(text, layers)
    if moe_layers == 0:
        return None
    latent = number(text, "routed_expert_hidden_size", "moe_latent_size", default=0)
    intermediate = number(text, *size_keys)
    always = int(family.routing is Routing.LLAMA4)
    shared = number(text, "n_shared_experts", "num_shared_experts", default=always, least=0)
    shared = number(text, *SHARED_SIZES, default=shared * intermediate, least=0)
    return Model(
        model_type=plain(types[0] or types[1] or "unnamed"),
        family=family,
        hidden=latent or number(text, "hidden_size"),
        intermediate=intermediate,
        experts=number(text, *EXPERTS),
        top_k=number(text, *TOP_K, default=0),
        moe_layers=moe_layers,
        heads=number(text, "num_attention_heads", default=0),
        kv_heads=number(text, "num_key_value_heads", default=0),
        activation=family.activation or _activation(text),
        routing=read_routing(text, family),
        scales_routes=any(text.get(key) not in (None, 1) for key in ROUTE_SCALES),
        clamped=(family.clamps and bool(text.get("swiglu_limit")))
        or any(items(text, family.clamp_limits)),
        rank_floor=number(text, "min_moe_intermediate_per_partition", default=256, least=0),
        quants=read_quants(outer, text, family, layers, moe_layers),
        shared_size=shared,
        shared_block=shared_expert_block(outer, text),
        quantised=is_quantised(outer, text),
        half=(word(text, "dtype", "torch_dtype") or word(outer, "dtype", "torch_dtype"))
        == "float16",
        other_activations=(
            (Activation.SWIGLUSTEP,) if any(items(text, family.step_limits)[:layers]) else ()
        ),
        other_sizes=other_sizes,
        draft_quants=read_draft_quants(outer, text, family, layers) if with_draft else (),
        around=read_around(outer, text, layers, moe_layers, shared),
        expert_groups=number(text, "n_group", "num_expert_group", default=1, least=0),
    )


def read_dense_model(outer: Json) -> Model:
    """A model for which `read_model` gives None. It has no experts, and the rest may be missing."""
    text = {
        key: value
        for key, value in text_config(outer).items()
        if key not in _VARYING or not isinstance(value, list)
    }
    layers = number(text, "num_hidden_layers", "num_layers", "n_layer", default=1)
    hidden = number(text, "hidden_size", default=0)
    return Model(
        model_type=plain(word(outer, "model_type") or "unnamed"),
        family=UNKNOWN,
        hidden=hidden,
        intermediate=0,
        experts=0,
        top_k=0,
        moe_layers=0,
        heads=number(text, "num_attention_heads", "n_head", default=0),
        kv_heads=number(text, "num_key_value_heads", default=0),
        activation=Activation.SILU,
        routing=Routing.SOFTMAX,
        scales_routes=False,
        clamped=False,
        rank_floor=0,
        quants=(BF16,),
        shared_size=0,
        shared_block=0,
        quantised=is_quantised(outer, text),
        around=read_around(outer, text, layers, 0, 0),
    )


def _first_of_lists(
    text: Json, family: Family, size_keys: tuple[str, ...]
) -> tuple[Json, tuple[int, ...]]:
    """Some models give a value for each layer, or for text and for vision. Also the other sizes."""
    lists = {
        key: [whole(value, key) for value in text[key]]
        for key in (*EXPERTS, *TOP_K, *size_keys)
        if family not in FAMILIES.values() and text.get(key) and isinstance(text[key], list)
    }
    if lists and family is UNKNOWN:
        raise NotModelledError(
            f"experts that differ within a model ('{min(lists)}') are not modelled"
        )
    sizes = tuple(dict.fromkeys(lists.get(str(first_key(text, *size_keys)), ())))
    return text | {key: values[0] for key, values in lists.items()}, sizes[1:]


def text_config(outer: Json) -> Json:
    """The table that describes the language model: itself, not a copy."""
    config = outer
    for keys in (("thinker_config",), ("text_config", "llm_config", "language_config")):
        if section(config, *keys):
            config = config[str(first_key(config, *keys))]
    return config


def _has_experts(text: Json, family: Family) -> bool:
    if text.get("enable_moe_block") is False:
        return False
    key = first_key(text, *EXPERTS)
    if key is not None:
        return isinstance(text[key], list) or number(text, key, least=0) > 1
    if family.always_moe or text.get("enable_moe_block") or first_key(text, *TOP_K, *EXPERT_SIZES):
        raise BadInputError("the config is a MoE model's, but has none of " + ", ".join(EXPERTS))
    if hint := _moe_key(text):
        raise NotModelledError(f"experts described by '{plain(hint)}' are not modelled")
    if not first_key(text, "hidden_size", "d_model", "n_embd", "dim"):
        raise BadInputError("this is no model's config: it has no 'hidden_size'")
    return False


def _moe_key(config: Json) -> str | None:
    """A key, here or one level down, which shows that the model is not dense."""
    tables = [config, *(value for value in config.values() if isinstance(value, dict))]
    keys = (str(key) for table in tables for key, value in table.items() if value)
    return next((key for key in keys if "expert" in key or "moe" in key.split("_")), None)


def _layer_count(text: Json) -> int:
    kinds = items(text, "layers_block_type")
    return number(text, "num_hidden_layers", "num_layers", default=len(kinds) or None)


def _moe_layers(text: Json, layers: int) -> int:
    if pattern := word(text, "hybrid_override_pattern"):
        return pattern.count("e")
    if "moe" in (kinds := items(text, "layers_block_type")):
        return kinds.count("moe")
    if "sparse" in (kinds := items(text, "mlp_layer_types")):
        return kinds.count("sparse")
    if isinstance(text.get("moe_layer_freq"), list):
        return sum(map(bool, text["moe_layer_freq"]))
    if listed := word(text, "moe_layers_enum"):  # Step's, as in "3,4,5"
        return min(len(listed.split(",")), layers)
    first = number(text, "first_k_dense_replace", "num_dense_layers", default=0, least=0)
    every = number(text, "moe_layer_freq", default=1)
    step = number(text, "decoder_sparse_step", "interleave_moe_layer_step", default=1)
    dense = {index for index in items(text, "mlp_only_layers") if isinstance(index, int)}
    return sum(
        index % every == 0 and (index + 1) % step == 0 and index not in dense
        for index in range(first, layers)
    )


def _activation(text: Json) -> Activation:
    name = word(text, "mlp_hidden_act", "hidden_act", "hidden_activation")
    if name not in ACTIVATIONS:
        raise NotModelledError(f"the activation '{plain(name)}' is not modelled")
    return ACTIVATIONS[name]
