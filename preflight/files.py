"""Reading a model's config files from a folder, a file or the Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from moepad.preflight.text import describe, plain
from moepad.shared.errors import BadInputError

Json = dict[str, Any]

CONFIG = "config.json"
QUANT_CONFIG = "hf_quant_config.json"
MAX_BYTES = 16 * 2**20
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def read_bytes(path: Path) -> bytes:
    name = plain(path, 200)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInputError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise BadInputError(f"{name} is over 16 MiB, too large for a config file")
    if not data.strip():
        raise BadInputError(f"{name} is empty")
    if data.startswith(b"version https://git-lfs"):
        raise BadInputError(f"{name} is a Git LFS pointer: run `git lfs pull` for the real file")
    return data


def read_json(path: Path) -> Json:
    name = plain(path, 200)
    data = read_bytes(path)
    try:
        value = json.loads(data)  # From bytes, so that a BOM and UTF-16 are understood.
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise BadInputError(f"{name} is not valid JSON: {error.msg} at {where}") from None
    except UnicodeDecodeError:
        raise BadInputError(f"{name} is not JSON: it is neither UTF-8 nor UTF-16 text") from None
    except (RecursionError, ValueError):
        raise BadInputError(f"{name} has JSON nested too deeply or a number too long") from None
    if not isinstance(value, dict):
        raise BadInputError(f"{name} must hold a JSON object, not {describe(value)}")
    return value


def load_config(source: str, revision: str | None = None) -> Json:
    """`config.json`, with `hf_quant_config.json` merged in where vLLM would read it."""
    if not source.strip():
        raise BadInputError("the model is an empty string")
    path = Path(os.path.expanduser(source))
    local = os.path.exists(path)
    if local:
        config = read_json(path / CONFIG if path.is_dir() else path)
    elif HUB_ID.fullmatch(source) and not source.endswith(".json"):
        from moepad.preflight.hub import fetch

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
            found = fetch(source, QUANT_CONFIG, revision)
        if found is not None:
            config["quantization_config"] = read_json(found)
    return config
