"""What a config says of the linear layers beside the experts: which columns share a scale."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

Config = Mapping[str, Any]
_SKIPS = ("ignore", "exclude", "exclude_modules", "ignored_layers", "modules_to_not_convert")
_ANY_LAYER = {"re", "d", "model", "language_model", "backbone", "layers", "Linear"}
_CHOICE = re.compile(r"\((?:\?:)?([\w|]+)\)")
_NUMBER = re.compile(r"layers\\?\.(\d+)")
_ROUTED = re.compile(r"\.experts\.\d")


class LinearFormat(NamedTuple):
    bits: float = 16
    """Of a weight, with its share of the scales."""
    columns: int = 1
    """The input columns that must stay on one rank."""
    rows: int = 1
    """Likewise, of the output."""
    ordered: bool = False
    """Whether it has activation ordering, and so every scale on every rank."""
    fp8_by_row: bool = False
    """Whether it is FP8 with a scale for each row, and FP8 activations."""


UNQUANTISED = LinearFormat()
_BY_NAME = {
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4"), LinearFormat(4.5, 16)),
    **dict.fromkeys(("fp8_pb_wo", "fp8_block_scales"), LinearFormat(8, 128, 128)),
    # Each rank makes blocks of its own rows. Only its activations need whole groups of columns.
    "fp8_per_block": LinearFormat(8, 128),
    **dict.fromkeys(("fp8", "fp8_per_tensor"), LinearFormat(8)),
    "fp8_per_channel_per_token": LinearFormat(8, fp8_by_row=True),
    "mxfp8": LinearFormat(8.25, 32),
}
"""ModelOpt's algorithms, and the values of --quantization that quantise at load."""


class LinearPart(NamedTuple):
    words: str
    """Those that models have in the layer's name."""
    layers: range = range(0)
    """The decoder layers that have it, where a config tells."""


def picks_out(pattern: str, part: LinearPart) -> bool:
    """Whether a module name or pattern picks out `part`, by its words. Patterns are never run."""
    if len(pattern) > 500 or _ROUTED.search(pattern):
        return False
    choice, own = _CHOICE.search(pattern), part.words.split()
    for option in choice[1].split("|") if choice else [""]:
        words = set(re.findall(r"[A-Za-z_]\w*", _CHOICE.sub(option, pattern))) - _ANY_LAYER
        if not words and (number := _NUMBER.search(pattern)):
            return int(number[1]) in part.layers[-1:]
        if all(any(each.startswith(word) for each in own) for word in words):
            return True
    return False


def _skipped(config: Config) -> Iterator[str]:
    for key in _SKIPS:
        yield from (name for name in config.get(key) or () if ".experts." not in name)
    yield from (name[2:] for name in config.get("dynamic") or () if name.startswith("-:"))
    own = config.get("extra_config") or {}
    yield from (n for n in own if own[n].get("bits", 0) >= 16 and ".experts." not in n)


def _integers(bits: int, group: int | None, ordered: bool) -> LinearFormat:
    word = 32 // bits
    if not group or group < 0:
        return LinearFormat(bits, word, word)
    return LinearFormat(bits + 16 / group, word if ordered else group, word, ordered)


def _compressed_tensors(config: Config, part: LinearPart) -> LinearFormat:
    groups = sorted(config["config_groups"].values(), key=lambda each: "Linear" in each["targets"])
    for group in groups:
        if any(picks_out(target, part) for target in group["targets"]):
            weights = group["weights"]
            bits, size = weights["num_bits"], weights.get("group_size")
            if block := weights.get("block_structure"):
                return LinearFormat(bits, block[1], block[0])
            if weights.get("type") == "int" and config.get("format") != "int-quantized":
                return _integers(bits, size, weights.get("actorder") == "group")
            if size:
                return LinearFormat(bits + 8 / size, size)
            by_row = (weights.get("type"), weights.get("strategy")) == ("float", "channel")
            return LinearFormat(bits, fp8_by_row=by_row and bool(group.get("input_activations")))
    return UNQUANTISED


def _read(config: Config, part: LinearPart) -> LinearFormat:
    method = str(config.get("quant_method")).lower()
    if any(picks_out(name, part) for name in _skipped(config)):
        return UNQUANTISED
    if algo := config.get("quant_algo"):
        table = config.get("quantized_layers") or {}
        own = (table[name] for name in table if ".experts" not in name and picks_out(name, part))
        return _BY_NAME.get(next(own, config).get("quant_algo", algo).lower(), UNQUANTISED)
    if block := config.get("weight_block_size"):
        return LinearFormat(8, block[1], block[0])
    if method in ("gptq", "awq", "auto-round"):
        listed = config.get("modules_in_block_to_quantize")
        names = [n for each in listed or () for n in ([each] if isinstance(each, str) else each)]
        if listed and not any(picks_out(name, part) for name in names):
            return UNQUANTISED
        group = config.get("group_size") or config.get("q_group_size")
        return _integers(config.get("bits") or config["w_bit"], group, bool(config.get("desc_act")))
    if method == "compressed-tensors":
        return _compressed_tensors(config, part)
    if method == "quark":
        group = config["global_quant_config"]["weight"].get("group_size")
        return LinearFormat(4 + 8 / group, group) if group else LinearFormat(8)
    return _BY_NAME.get(method, UNQUANTISED)


def linear_format(outer: Config, text: Config, part: LinearPart, at_load: str = "") -> LinearFormat:
    """A format that is not understood counts as unquantised. The layers that vLLM then builds have
    the last word: the resharder refuses to cut a group that they turn out to have."""
    with suppress(LookupError, TypeError, AttributeError, ValueError, ArithmeticError):
        config = outer.get("quantization_config") or text.get("quantization_config")
        if not config:
            return _BY_NAME.get(at_load, UNQUANTISED)
        found = _read({**config, **config.get("quantization", {})}, part)
        if all(type(size) is int and size > 0 for size in (found.columns, found.rows)):
            return found
    return UNQUANTISED


def mean_bits(outer: Config, text: Config, part: LinearPart, layers: int) -> float:
    """The mean bits of a weight, over the `layers` that have the part. A config may leave some
    unquantised."""
    with suppress(LookupError, TypeError, AttributeError, ValueError, ArithmeticError):
        given = outer.get("quantization_config") or text["quantization_config"]
        config = {**given, **given.get("quantization", {}), "quantization": {}}
        numbered = {name: found for name in _skipped(config) if (found := _NUMBER.search(name))}
        plain = {
            int(found[1])
            for name, found in numbered.items()
            if picks_out(name.replace(found[0], ""), part)
            if not part.layers or int(found[1]) in part.layers
        }
        config |= {key: [n for n in config.get(key) or () if n not in numbered] for key in _SKIPS}
        bits = linear_format({"quantization_config": config}, {}, part).bits
        return bits + (16 - bits) * min(len(plain) / layers, 1)
    return UNQUANTISED.bits
