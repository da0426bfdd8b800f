"""Cuts a checkpoint's config and headers down to a few layers, few experts and a small vocabulary.

The hidden size, the heads and the widths stay. What is cut keeps its rest over the ranks.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from moepad.preflight.inputs.fields import first_key
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.model import EXPERTS, text_config
from moepad.prove.whole.headers import Headers

_TOWER = re.compile(r"(^|\.)(visual|vision_(tower|model)|audio_tower)\.")
_LAYER = re.compile(r"(?<![^.])(?:layers|h|blocks)\.(\d+)(?![^.])")
_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")
_FOR_ALL_EXPERTS = re.compile(
    r"\.experts\.(?!\d)|\.moe\.|\.(gate|router)\.|correction_bias|expert_bias"
)
_READ_BY_A_DRAFT = re.compile(r"(aux_hidden_state|target)_layer_ids$")
_FIRST_LAYERS = 8
"""Among these, layers are not skipped, so that a rule such as `every fourth` still holds."""
_FEW_VALUES = 4
_SMALL_VOCAB, _VOCAB_STEP = 2048, 64


class Description(NamedTuple):
    config: Json
    headers: Headers


def _layer_count(text: Json) -> int:
    return int(text.get("num_hidden_layers") or len(text.get("layers_block_type") or ()))


def _is_for_each_layer(key: str, value: Any, count: int) -> bool:
    """Such a list may go on for the MTP layers."""
    is_sequence = isinstance(value, list) or (isinstance(value, str) and key.endswith("pattern"))
    return is_sequence and len(value) >= count and not key.startswith("mtp")


def _decoder_layer(name: str) -> int | None:
    found = None if re.search(r"(^|\.)mtp\.", name) else _LAYER.search(name)
    return int(found[1]) if found else None


def choose_layers(full: Description, completed: Json, least: int) -> list[int]:
    """The first of each kind. `completed` is the language model's config with its defaults."""
    count, tensors = _layer_count(completed), defaultdict(set)
    for name, header in full.headers.items():
        if not _TOWER.search(name):
            tensors[_decoder_layer(name)].add((_EXPERT.sub("", _LAYER.sub("", name)), header))
    settings = (item for table in _tables(completed) for item in table.items())
    lists = [value for key, value in settings if _is_for_each_layer(str(key), value, count)]
    lists = [each for each in lists if len(set(map(repr, each))) <= _FEW_VALUES]
    first_sharing_kv = count - (completed.get("num_kv_shared_layers") or 0)
    firsts: dict[object, int] = {}
    for layer in range(count):
        own = (frozenset(tensors[layer]), *(repr(each[layer]) for each in lists))
        firsts.setdefault((*own, layer >= first_sharing_kv), layer)
    leading = max(least, *(layer + 1 for layer in firsts.values() if layer < _FIRST_LAYERS))
    return sorted({*range(min(leading, count)), *firsts.values()})


class _Renumbering:
    def __init__(self, layers: list[int], count: int) -> None:
        self.layers, self.count = layers, count

    def place(self, layer: int) -> int | None:
        """None for a layer that is left out. MTP's layers follow the last."""
        if layer >= self.count:
            return layer - self.count + len(self.layers)
        return self.layers.index(layer) if layer in self.layers else None

    def name(self, name: str) -> str | None:
        if (layer := _decoder_layer(name)) is None:
            return name
        place = self.place(layer)
        if place is None:
            return None
        return _LAYER.sub(lambda found: found[0].replace(found[1], str(place)), name, count=1)

    def names_in(self, value: Any) -> Any:
        """In a quantisation config, whose lists and keys name layers."""
        if isinstance(value, dict):
            return {new: self.names_in(each) for k, each in value.items() if (new := self.name(k))}
        if isinstance(value, list):
            own = (self.name(each) if isinstance(each, str) else each for each in value)
            return [self.names_in(each) for each in own if each is not None]
        return value

    def _places(self, layers: Iterator[int]) -> list[int]:
        return [place for layer in layers if (place := self.place(layer)) is not None]

    def setting(self, key: str, value: Any) -> Any:
        if key == "num_hidden_layers":
            return len(self.layers)
        if key == "num_kv_shared_layers" and value:
            return sum(layer >= self.count - value for layer in self.layers)
        if _is_for_each_layer(key, value, self.count):
            kept = [each for layer, each in enumerate(value) if self.place(layer) is not None]
            return "".join(kept) if isinstance(value, str) else kept
        if isinstance(value, dict) and key.endswith("attention_config"):
            return {inner: self.setting(inner, each) for inner, each in value.items()}
        if "layer" not in key or _READ_BY_A_DRAFT.search(key):
            return value
        if isinstance(value, list) and all(isinstance(each, int) for each in value):
            return self._places(iter(value))
        if isinstance(value, str) and re.fullmatch(r"\d+(, ?\d+)*", value):
            return ",".join(map(str, self._places(map(int, value.split(",")))))
        if isinstance(value, dict) and all(layer.isdigit() for layer in value):
            places = ((self.place(int(layer)), each) for layer, each in value.items())
            return {str(place): each for place, each in places if place is not None}
        return value


def _tables(config: Json) -> Iterator[Json]:
    """Itself and those inside it, but for a tower's and for the quantisation's."""
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and not re.match("vision|audio|quantization", str(key)):
            yield from _tables(value)


def with_layers(full: Description, layers: list[int]) -> Description:
    config = copy.deepcopy(full.config)
    text = text_config(config)
    renumber = _Renumbering(layers, _layer_count(text))
    if len(layers) < renumber.count:
        text.update({key: renumber.setting(key, value) for key, value in text.items()})
        for table in [text] if text is config else [text, config]:
            if "quantization_config" in table:
                table["quantization_config"] = renumber.names_in(table["quantization_config"])
    names = ((renumber.name(name), header) for name, header in full.headers.items())
    return Description(config, {name: h for name, h in names if name and not _TOWER.search(name)})


def with_experts_of(full: Description, config: Json) -> Description:
    """The checkpoint under a `config` that differs from its own only in the number of experts."""
    if not (key := first_key(text_config(config), *EXPERTS)):
        return full
    many, few = (text_config(each)[key] for each in (full.config, config))
    if many == few:
        return full
    headers = {}
    for name, header in full.headers.items():
        if found := _EXPERT.search(name):
            if int(found[0]) < few:
                headers[name] = header
        elif _FOR_ALL_EXPERTS.search(name) and header.shape[:1] == (many,) and "shared" not in name:
            headers[name] = header._replace(shape=(few, *header.shape[1:]))
        else:
            headers[name] = header
    return Description(config, headers)


def may_cut_vocab(full: Description) -> bool:
    """Not where the head is packed, since then its tensors' shapes do not show the vocabulary."""
    vocab = text_config(full.config).get("vocab_size")
    head = [header.shape for name, header in full.headers.items() if "lm_head." in name]
    return all(shape[:1] in ((), (1,), (vocab,)) for shape in head) or "d2t" in full.headers


def with_small_vocab(full: Description, ranks: int) -> Description:
    config, sizes, step = copy.deepcopy(full.config), {}, _VOCAB_STEP * ranks
    for table in _tables(config):
        for key in ("vocab_size", "draft_vocab_size", "vocab_size_per_layer_input"):
            if isinstance(size := table.get(key), int) and size > 4 * _SMALL_VOCAB:
                spare = 0 if key == "draft_vocab_size" else step  # a draft's is the smaller
                table[key] = sizes[size] = _SMALL_VOCAB // step * step + spare + size % step
    vocab = text_config(config).get("vocab_size", 0)
    for table in _tables(config) if sizes else ():
        ids = (key for key in table if key.endswith("token_id") and isinstance(table[key], int))
        table.update({key: vocab - 1 for key in ids if table[key] >= vocab})
    of_vocab = re.compile(r"embed|head|output|d2t|t2d|tid2eid|wte|markov")
    headers = {
        name: header._replace(shape=(sizes[header.shape[0]], *header.shape[1:]))
        if header.shape and header.shape[0] in sizes and of_vocab.search(name)
        else header
        for name, header in full.headers.items()
    }
    return Description(config, headers)


def read_first_layers(config: Json) -> int:
    """Has a draft's config read its target's first layers, and says how many that must have."""
    most = 0
    for table in _tables(config):
        for key in filter(_READ_BY_A_DRAFT.search, table):
            if table[key]:
                table[key] = list(range(1, len(table[key]) + 1))
                # vLLM reads a `target_layer_ids` at the start of the layer after.
                most = max(most, len(table[key]) + 1 + (key == "target_layer_ids"))
    return most
