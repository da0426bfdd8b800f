"""Writes the small seeded checkpoints of a model and its draft."""

import copy
import json
import math
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from moepad.preflight.inputs.fields import number
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.model import EXPERTS, text_config
from moepad.preflight.inputs.source import CONFIG, QUANT_CONFIG
from moepad.prove.whole import shrink
from moepad.prove.whole.derived import derive_headers
from moepad.prove.whole.headers import Header, Headers
from moepad.prove.whole.ngrams import with_small_ngrams
from moepad.prove.whole.request import Source, WholeRequest
from moepad.prove.whole.seeding import DTYPES, Seeder
from moepad.prove.whole.shrink import Description
from moepad.shared.errors import UndeterminedError

_EAGLE3_READS = 3
"""How many of its target's layers, unless its config says."""
_OWN_FILES = ("*.py", "*processor_config.json", "tokenizer*.json")
"""What a model's code may read while it is built."""
_MOST_GIB = 32


def _write_config(source: Source, config: Json, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = dict(config)
    if "quantization" in (config.get("quantization_config") or {}):  # ModelOpt's own file
        (folder / QUANT_CONFIG).write_text(json.dumps(config.pop("quantization_config")))
    (folder / CONFIG).write_text(json.dumps(config))
    for pattern in _OWN_FILES:
        for file in source.folder.glob(pattern) if source.folder else ():
            shutil.copyfile(file, folder / file.name)


def _bytes(header: Header) -> int:
    return math.prod(header.shape) * DTYPES.get(header.dtype, torch.uint8).itemsize


def _save(source: Source, small: Description, folder: Path) -> None:
    sizes = {name: _bytes(header) for name, header in small.headers.items()}
    if (gib := sum(sizes.values()) / 2**30) > _MOST_GIB:
        largest = max(sizes, key=sizes.__getitem__)
        raise UndeterminedError(
            f"the smallest checkpoint of this model has {gib:.0f} GiB, and prove writes at most "
            f"{_MOST_GIB}. Its largest tensor is {largest}"
        )
    _write_config(source, small.config, folder)
    bits = re.search(r'"(?:num_|w_)?bits": (\d+)', json.dumps(small.config, sort_keys=True))
    experts = number(text_config(small.config), *EXPERTS, default=0, least=0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    seeder = Seeder(small.headers, int(bits[1]) if bits else 4, experts, device)
    tensors = {name: seeder.tensor(name) for name in small.headers}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _completed(request: WholeRequest, folder: Path) -> Json:
    from vllm.transformers_utils.config import get_config

    config = get_config(str(folder), bool(request.settings.get("trust_remote_code")))
    return dict(config.get_text_config().to_dict())


def _small_draft(request: WholeRequest, source: Source, headers: Headers) -> Description:
    """It keeps its layers. A draft that reads its target's is given the first ones."""
    if not headers:
        raise UndeterminedError("the draft has no safetensors files to name its tensors")
    config = copy.deepcopy(source.config)
    is_eagle3 = request.settings["speculative_config"].get("method") == "eagle3"
    if is_eagle3 and not shrink.read_first_layers(config):
        layers = {"eagle_aux_hidden_state_layer_ids": [0] * _EAGLE3_READS}
        config |= layers | {"eagle_config": config.get("eagle_config", {}) | layers}
    return Description(config, headers)


def small_checkpoints(
    request: WholeRequest, headers: list[Headers], scratch: Path
) -> list[Description]:
    """The model's, and that of a draft which has its own. `headers` are the real ones'."""
    _write_config(request.model, request.fewer_experts, scratch)
    if headers[0]:
        real = Description(request.model.config, headers[0])
        model = shrink.with_experts_of(real, request.fewer_experts)
    else:
        model = Description(request.fewer_experts, derive_headers(request, scratch))
    drafts = [_small_draft(request, request.draft, headers[1])] if request.draft else []
    least = max(1, *(shrink.read_first_layers(each.config) for each in (model, *drafts)))
    completed = _completed(request, scratch)
    model = with_small_ngrams(model, completed, request.layout.tp)
    layers = shrink.choose_layers(model, completed, least)
    both = [shrink.with_layers(model, layers), *drafts]
    if all(map(shrink.may_cut_vocab, both)):
        return [shrink.with_small_vocab(each, request.layout.tp) for each in both]
    return both


def write(
    rank: int, scratch: Path, request: WholeRequest, headers: list[Headers], folder: Path
) -> Json:
    """To `folder/model` and `folder/draft`. Returns the small language model's config."""
    small = small_checkpoints(request, headers, scratch / "config")
    _save(request.model, small[0], folder / "model")
    if request.draft:
        _save(request.draft, small[1], folder / "draft")
    return _completed(request, folder / "model")
