"""Finds a model's config in a folder, a file or the Hub."""

import os
import re
from contextlib import suppress
from pathlib import Path

from moepad.preflight.inputs.files import Json, read_json
from moepad.preflight.inputs.hub import fetch
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError

CONFIG = "config.json"
QUANT_CONFIG = "hf_quant_config.json"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_QUANTISED_NAME = re.compile(r"(?<![a-z])((nv|mx)?fp[48]|awq|gptq|int[48]|w[48]a\d+)(?![a-z0-9])")
_QUANTISED_TENSOR = re.compile(rb'experts[^"]{0,80}\.(qweight|weight_scale\w*|weight_packed)"')


def signs_of_quantisation(source: str) -> str | None:
    """The format that a model's name suggests, where its config says nothing of one. Its tensors'
    names are proof, and an error."""
    path = Path(os.path.expanduser(source))
    folder = path if os.path.isdir(path) or not os.path.exists(path) else path.parent
    with suppress(OSError), open(folder / "model.safetensors.index.json", "rb") as index:
        if found := _QUANTISED_TENSOR.search(index.read(2**22)):
            raise BadInputError(
                f"the experts of {plain(source, 200)} have `{found[1].decode()}` tensors, but its "
                f"config has no quantization_config: {QUANT_CONFIG} seems to be missing"
            )
    own = folder.parent.parent if folder.parent.name == "snapshots" else folder
    name = (path.stem if path.suffix == ".json" and path.name != CONFIG else own.name).lower()
    named = None if "bf16" in name else _QUANTISED_NAME.search(name)
    return named[0].upper() if named else None


def load_config(source: str, revision: str | None = None) -> Json:
    """`config.json`, with `hf_quant_config.json` merged in where vLLM would read it."""
    if not source.strip():
        raise BadInputError("the model is an empty string")
    path = Path(os.path.expanduser(source))
    local = os.path.exists(path)
    if local:
        config = read_json(path / CONFIG if path.is_dir() else path)
    elif HUB_ID.fullmatch(source) and not source.endswith(".json"):
        found = fetch(source, CONFIG, revision)
        if found is None:
            raise BadInputError(f"{plain(source, 200)} has no {CONFIG} on the Hub")
        config = read_json(found)
    else:
        raise BadInputError(
            f"{plain(source, 200)}: no such file or folder, and it is no Hub id (owner/name)"
        )
    if config.get("quantization_config") is None:
        if local:
            beside = (path if path.is_dir() else path.parent) / QUANT_CONFIG
            found = beside if os.path.lexists(beside) else None
        else:
            found = fetch(source, QUANT_CONFIG, revision, optional=True)
        if found is not None:
            config["quantization_config"] = read_json(found)
    return config
