"""Finds a model's config in a folder, a file or the Hub."""

import os
import re
from pathlib import Path

from moepad.preflight.inputs.files import Json, read_json
from moepad.preflight.inputs.hub import fetch
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError

CONFIG = "config.json"
QUANT_CONFIG = "hf_quant_config.json"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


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
            found = beside if os.path.exists(beside) else None
        else:
            found = fetch(source, QUANT_CONFIG, revision, optional=True)
        if found is not None:
            config["quantization_config"] = read_json(found)
    return config
