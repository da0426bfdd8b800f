"""How a checkpoint stores its routed experts."""

import re
from collections import Counter
from itertools import groupby
from typing import NamedTuple

from moepad.preflight.errors import NotModelledError
from moepad.preflight.inputs import families
from moepad.preflight.inputs.fields import items, number, section, whole, word
from moepad.preflight.inputs.files import Json
from moepad.preflight.names import Format, Method, Storage
from moepad.preflight.text import plain
from moepad.shared import formats
from moepad.shared.errors import BadInputError
from moepad.shared.formats import Encoding
from moepad.shared.linear_formats import LinearPart, picks_out
from moepad.shared.padding import MXFP4_GROUP, NVFP4_GROUP

FP8_BLOCK = 128
GROUPS = {Storage.MXFP4: MXFP4_GROUP, Storage.NVFP4: NVFP4_GROUP}
BYTES_PER_WEIGHT = {
    Storage.BF16: 2.0,
    Storage.FP8: 1.0,
    Storage.W8A8: 1.0,
    Storage.MXFP8: 1 + 1 / MXFP4_GROUP,
    Storage.MXFP6: 0.75 + 1 / MXFP4_GROUP,
    Storage.MXFP4: 0.5 + 1 / MXFP4_GROUP,
    Storage.NVFP4: 0.5 + 1 / NVFP4_GROUP,
}
MODELOPT = {
    "nvfp4": Format.NVFP4,
    "w4a16_nvfp4": Format.NVFP4_A16,
    "fp8": Format.FP8_STATIC,
    "mxfp8": Format.MXFP8,
    "fp8_pb_wo": Format.FP8_BLOCK,
    "fp8_block_scales": Format.FP8_BLOCK,
}
_ENCODINGS: dict[Format | Storage, Encoding] = {
    Format.FP8_BLOCK: formats.FP8_BLOCK,
    Format.FP8_CHANNEL: Encoding("fp8"),
    Storage.FP8: formats.FP8_TENSOR,
    Storage.BF16: formats.FLOAT,
    Storage.MXFP4: formats.MXFP4,
    Storage.NVFP4: formats.NVFP4,
    Storage.MXFP6: formats.MXFP6,
    Storage.MXFP8: formats.MXFP8,
    Storage.W8A8: Encoding("int", bits=8),
}
_EXPERTS = LinearPart(
    "mlp ffn moe block_sparse_moe feed_forward gate_proj up_proj down_proj w1 w2 w3"
)
LAYER = re.compile(r"layers\\?\.(\d{1,6})\b")


class Quant(NamedTuple):
    format: Format
    method: Method = Method.NATIVE
    group: int = 0
    """Of integers: the columns that share a scale, or 0 for a whole row."""
    zeros: bool = False
    auto_round: bool = False
    fp8_inputs: bool = False
    """Of integers, whose activations otherwise have 16 bits."""

    @property
    def storage(self) -> Storage:
        return self.format.storage

    @property
    def encoding(self) -> Encoding:
        """The encoding of the weights that the kernel gets."""
        if self.storage is not Storage.INTEGERS:
            return _ENCODINGS.get(self.format) or _ENCODINGS[self.storage]
        packings: dict[Method, formats.Packing] = {Method.GPTQ: "gptq", Method.AWQ: "awq"}
        packing = packings.get(self.method, "compressed-tensors")
        bits = 4 if self.format is Format.INT4 else 8
        return Encoding("int", self.group, 1, bits, self.zeros, packing)

    @property
    def bytes_per_weight(self) -> float:
        if self.storage is not Storage.INTEGERS:
            return BYTES_PER_WEIGHT[self.storage]
        return (0.5 if self.format is Format.INT4 else 1) + (2 / self.group if self.group else 0)


BF16 = Quant(Format.BF16)


def read_quants(
    outer: Json, text: Json, family: families.Family, layers: int, moe_layers: int
) -> tuple[Quant, ...]:
    """Every format that routed experts have, the commonest first."""
    config = quant_config(outer, text)
    if not config:
        return (BF16,)
    method = word(config, "quant_method")
    if method.startswith("modelopt") or (not method and "quant_algo" in config):
        quants = _modelopt(config, layers)
    elif method in ("fp8", "deepseek_v4_fp8"):
        quants = [_fp8({**config, **text, **outer}, family)]
    elif method in ("mxfp4", "gpt_oss_mxfp4"):
        quants = [Quant(Format.MXFP4)]
    elif method == "quark":
        quants = _quark(config, layers)
    elif method == "compressed-tensors":
        native = family is families.KIMI_K3 and word(config, "format") == "mxfp4-pack-quantized"
        quants = [Quant(Format.MXFP4)] if native else _compressed_tensors(config, layers)
    elif method in ("gptq", "awq"):
        quants = [_gptq_or_awq(Method(method), config, layers)]
    elif method == "auto-round":
        quants = [_auto_round(config, layers)]
    elif method:
        raise NotModelledError(f"the quantisation method '{plain(method)}' is not modelled")
    else:
        raise BadInputError("'quantization_config' has no 'quant_method'")
    skipped = _skipped_layers(config, layers)
    if None in skipped or len(skipped) >= moe_layers:
        return (BF16,)
    ranked = [quant for quant, _ in Counter(quants).most_common()]
    return tuple(dict.fromkeys(ranked + ([BF16] if skipped else [])))


def is_quantised(outer: Json, text: Json) -> bool:
    return bool(quant_config(outer, text))


def _in_the_draft(name: str, layers: int) -> bool:
    """Whether a module name or pattern covers the routed experts of an MTP layer."""
    layer = LAYER.search(name)
    if "mtp" not in name and not (layer and int(layer[1]) >= layers):
        return False
    rest = re.sub(r"^re:|mtp\w*|model|language|layers|mlp|[\W\d_]", "", name)
    return rest == "" or rest.startswith("experts")


def read_draft_quants(
    outer: Json, text: Json, family: families.Family, layers: int
) -> tuple[Quant, ...] | None:
    config = quant_config(outer, text)
    table = section(config, "quantized_layers")
    try:
        if any(_in_the_draft(name, layers) for name in skipped_modules(config)):
            return (BF16,)
        if not table:
            return read_quants(outer, text, family, layers, layers)[:1]
        own = (section(table, name) for name in table if _in_the_draft(name, layers))
        found = dict.fromkeys(_modelopt_format(word(each, "quant_algo")) for each in own)
    except NotModelledError:
        return None
    return tuple(found) or (BF16,)


def shared_expert_block(outer: Json, text: Json) -> int:
    """The FP8 block that a shared expert's shard must be a multiple of; 1 if there is none."""
    config = quant_config(outer, text)
    shape = items(config, "weight_block_size")
    groups = section(config, "config_groups")
    for group in (section(groups, name) for name in groups):
        if "Linear" in items(group, "targets") and not shape:
            shape = items(section(group, "weights"), "block_structure")
    if not shape or any(
        "shared_expert" in name and "gate" not in name for name in skipped_modules(config)
    ):
        return 1
    return whole(shape[-1], "weight_block_size")


def quant_config(outer: Json, text: Json) -> Json:
    config = section(outer, "quantization_config") or section(text, "quantization_config")
    config = config or section(outer, "compression_config")
    return config | section(config, "quantization")


def skipped_modules(config: Json) -> list[str]:
    keys = ("ignore", "exclude", "exclude_modules", "ignored_layers", "modules_to_not_convert")
    named = [name for key in keys for name in items(config, key) if isinstance(name, str)]
    own = section(config, "extra_config")
    return named + [name for name in own if number(section(own, name), "bits", default=1) >= 16]


def _names_experts(name: object, layers: int) -> bool:
    """Whether a module name or pattern picks out routed experts. Patterns are never run."""
    if not isinstance(name, str) or "(?!" in name or "mtp" in name:
        return False
    if "experts" not in name.replace("shared_experts", ""):
        return False
    layer = LAYER.search(name)
    return layer is None or int(layer[1]) < layers


def _skipped_layers(config: Json, layers: int) -> set[str | None]:
    """The layers whose experts stay unquantised; None stands for all."""
    matches = [
        LAYER.search(name) for name in skipped_modules(config) if _names_experts(name, layers)
    ]
    return {match and match[1] for match in matches}


def _block(method: Method, config: Json, key: str) -> Quant:
    shape = [whole(size, key) for size in items(config, key)]
    if shape != [FP8_BLOCK, FP8_BLOCK]:
        raise NotModelledError(f"FP8 experts in blocks of {plain(tuple(shape))} are not modelled")
    return Quant(Format.FP8_BLOCK, method)


def _fp8(config: Json, family: families.Family) -> Quant:
    if family in (families.DEEPSEEK_V4, families.DEEPSEEK_V41):
        dtype = word(config, "expert_dtype") or "fp4"
        if dtype not in ("fp4", "fp8"):
            raise NotModelledError(f"the expert_dtype '{plain(dtype)}' is not modelled")
        if dtype == "fp4":
            nvfp4 = word(config, "moe_quant_algo") == "nvfp4"
            return Quant(Format.NVFP4 if nvfp4 else Format.MXFP4, Method.FP8)
    if word(config, "store_dtype") == "mxfp4":
        return Quant(Format.MXFP4, Method.FP8)
    if config.get("weight_block_size") is not None:
        return _block(Method.FP8, config, "weight_block_size")
    static = word(config, "activation_scheme") == "static"
    return Quant(Format.FP8_STATIC if static else Format.FP8_DYNAMIC, Method.FP8)


def _integers(method: Method, bits: object, group: object, zeros: bool) -> Quant:
    if bits not in (4, 8) or group not in (None, -1, 32, 64, 128):
        raise NotModelledError(
            f"{plain(bits)}-bit integers in groups of {plain(group)} are not modelled"
        )
    size = 0 if group in (None, -1) else whole(group, "group_size")
    return Quant(Format.INT4 if bits == 4 else Format.INT8, method, size, zeros)


def _gptq_or_awq(method: Method, config: Json, layers: int) -> Quant:
    awq = method is Method.AWQ
    if config.get("desc_act") or (not awq and config.get("sym") is False):
        raise NotModelledError("GPTQ with activation ordering or zero points is not modelled")
    if any(_names_experts(name, layers) for name in section(config, "dynamic")):
        raise NotModelledError("GPTQ with settings of its own for some experts is not modelled")
    bits = number(config, "bits", "w_bit")
    group = number(config, "group_size", "q_group_size", least=-1)
    if awq and (bits != 4 or group < 0):
        raise NotModelledError("AWQ is modelled only in 4-bit groups")
    return _integers(method, bits, group, awq)


def _auto_round(config: Json, layers: int) -> Quant:
    """vLLM serves its integers as GPTQ or as AWQ, whichever way they are packed."""
    packing = word(config, "packing_format") or "auto_round:auto_gptq"
    method = next((each for each in (Method.GPTQ, Method.AWQ) if each.lower() in packing), None)
    if method is None or word(config, "data_type") not in ("", "int"):
        raise NotModelledError("auto-round is modelled only for integers packed as GPTQ or AWQ")
    if (method is Method.AWQ) == (config.get("sym") is not False):
        raise NotModelledError("auto-round is modelled as symmetric GPTQ, and as asymmetric AWQ")
    own, plain_layers = section(config, "extra_config"), set(skipped_modules(config))
    for name in (name for name in own if _names_experts(name, layers) and name not in plain_layers):
        settings = section(own, name)
        if any(settings[key] != config.get(key) for key in {"bits", "group_size"} & {*settings}):
            raise NotModelledError(
                "auto-round with other settings for some experts is not modelled"
            )
    return _gptq_or_awq(method, config, layers)._replace(auto_round=True)


def _modelopt(config: Json, layers: int) -> list[Quant]:
    algos = Counter([word(config, "quant_algo")])
    if "" in algos:
        raise BadInputError("the ModelOpt quantisation config has no 'quant_algo'")
    if "mixed_precision" in algos:
        table = section(config, "quantized_layers")
        if not table:
            raise BadInputError("a MIXED_PRECISION config needs 'quantized_layers'")
        names = (name for name in table if _names_experts(name, layers))
        algos = Counter()
        for _, alike in groupby(names, table.get):  # tens of thousands, nearly all the same
            first, *rest = alike
            algos[word(section(table, first), "quant_algo")] += 1 + len(rest)
        if not algos:
            raise NotModelledError("'quantized_layers' does not say what the experts are stored in")
    elif MODELOPT.get(next(iter(algos))) is Format.FP8_BLOCK:
        raise NotModelledError("ModelOpt's block FP8 is modelled only in MIXED_PRECISION")
    return [_modelopt_format(algo) for algo, _ in algos.most_common()]


def _modelopt_format(algo: str) -> Quant:
    if algo not in MODELOPT:
        raise NotModelledError(f"ModelOpt's {plain(algo).upper()} experts are not modelled")
    return Quant(MODELOPT[algo], Method.MODELOPT)


def _quark(config: Json, layers: int) -> list[Quant]:
    table = section(config, "layer_quant_config")
    names = [name for name in table if _names_experts(name, layers)]
    specs = [section(table, name) for name in names]
    if all(LAYER.search(name) for name in names):
        specs.insert(0, section(config, "global_quant_config"))
    return [_quark_format(spec) for spec in specs]


def _quark_format(spec: Json) -> Quant:
    if isinstance(spec.get("weight"), list) or isinstance(spec.get("input_tensors"), list):
        raise NotModelledError("Quark's two-stage quantisation is not modelled")
    weight, inputs = section(spec, "weight"), section(spec, "input_tensors")
    if not weight:
        raise BadInputError("the Quark config has no 'global_quant_config.weight'")
    stored, fed, static = word(weight, "dtype"), word(inputs, "dtype"), not inputs.get("is_dynamic")
    if stored == "fp4" and weight.get("group_size") == MXFP4_GROUP:
        if fed in ("", "fp4") or (fed == "fp8_e4m3" and static):
            return Quant(
                {"": Format.MXFP4, "fp4": Format.MXFP4_A4}.get(fed, Format.MXFP4_A8), Method.QUARK
            )
    elif stored == fed == "fp8_e4m3":
        if word(weight, "qscheme") == "per_channel":
            return Quant(Format.FP8_CHANNEL, Method.QUARK)
        if word(weight, "qscheme") == "per_tensor":
            return Quant(Format.FP8_STATIC if static else Format.FP8_DYNAMIC, Method.QUARK)
    raise NotModelledError(
        f"Quark's {plain(stored)} weights ({plain(word(weight, 'qscheme'))}) with "
        f"{plain(fed or '16-bit')} activations are not modelled"
    )


def _compressed_tensors(config: Json, layers: int) -> list[Quant]:
    table = section(config, "config_groups")
    groups = [section(table, name) for name in table]
    if not groups:
        raise BadInputError("the compressed-tensors config has no 'config_groups'")
    named = [g for g in groups if any(_names_experts(t, layers) for t in items(g, "targets"))]
    general = [g for g in groups if "Linear" in items(g, "targets")]
    targeted = [g for g in groups if any(picks_out(str(t), _EXPERTS) for t in items(g, "targets"))]
    # With none of these, any group's pattern may be the one that matches the experts.
    return [_compressed_format(group) for group in named or general or targeted or groups]


def _compressed_format(group: Json) -> Quant:
    method = Method.COMPRESSED_TENSORS
    weights, inputs = section(group, "weights"), section(group, "input_activations")
    if not weights:
        raise BadInputError("a compressed-tensors group has no 'weights'")
    kind, bits, strategy = word(weights, "type"), weights.get("num_bits"), word(weights, "strategy")
    if (kind, bits, weights.get("group_size")) == ("float", 4, MXFP4_GROUP):
        a8 = inputs.get("num_bits") == 8 and inputs.get("dynamic")
        return Quant(Format.MXFP4_A8 if a8 else Format.MXFP4_A4 if inputs else Format.MXFP4, method)
    if (kind, bits, weights.get("group_size")) == ("float", 6, MXFP4_GROUP):
        return Quant(Format.MXFP6, method)
    if (kind, bits, weights.get("group_size")) == ("float", 4, NVFP4_GROUP):
        return Quant(Format.NVFP4 if inputs else Format.NVFP4_A16, method)
    if kind == "int" and not inputs and weights.get("actorder") not in ("group", True):
        return _integers(method, bits, weights.get("group_size"), weights.get("symmetric") is False)
    fed = (word(inputs, "type"), inputs.get("num_bits"), word(inputs, "strategy"))
    w4a8 = (kind, bits, weights.get("group_size"), fed) == ("int", 4, 128, ("float", 8, "token"))
    if w4a8 and inputs.get("dynamic") and weights.get("symmetric") is not False:
        return _integers(method, bits, weights["group_size"], False)._replace(fp8_inputs=True)
    if (kind, bits, strategy, inputs.get("num_bits"), inputs.get("dynamic")) == (
        "int",
        8,
        "channel",
        8,
        True,
    ):
        return Quant(Format.W8A8, method)
    if (kind, bits) == ("float", 8) and inputs:
        if strategy == "block":
            return _block(method, weights, "block_structure")
        if strategy == "channel":
            return Quant(Format.FP8_CHANNEL, method)
        if strategy == "tensor" and not inputs.get("dynamic"):
            return Quant(Format.FP8_STATIC, method)
    raise NotModelledError(
        f"compressed-tensors' {plain(kind)}{plain(bits)} weights ({plain(strategy)}) "
        "are not modelled with these activations"
    )
