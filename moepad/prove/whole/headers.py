"""The names, shapes and types of a checkpoint's tensors, from its safetensors headers alone."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moepad.preflight.inputs.files import read_json, table
from moepad.preflight.text import plain
from moepad.prove.whole.request import Source
from moepad.shared.errors import BadInputError, UndeterminedError

_INDEX = "model.safetensors.index.json"


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    """As safetensors spells it: `BF16`, `F8_E4M3`."""


Headers = dict[str, Header]


def _files(folder: Path) -> list[Path]:
    """Those that vLLM would read. None of them unless all are here, and no saved shards."""
    if not (folder / _INDEX).is_file():
        found = sorted(folder.glob("*.safetensors"))
        return [file for file in found if not file.name.startswith("model-rank-")]
    names = set(table(read_json(folder / _INDEX).get("weight_map")).values())
    files = [folder / str(name) for name in sorted(names)]
    return files if all(file.is_file() for file in files) else []


def _in_file(file: Path) -> Iterator[tuple[str, Header]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "numpy") as tensors:
            for name in tensors.keys():  # noqa: SIM118  (it is no dict)
                tensor = tensors.get_slice(name)
                yield name, Header(tuple(tensor.get_shape()), tensor.get_dtype())
    except (SafetensorError, OSError) as error:
        raise BadInputError(f"cannot read {plain(file, 200)}: {plain(error, 200)}") from None


def _on_the_hub(source: Source) -> Headers:
    from huggingface_hub import errors, get_safetensors_metadata

    try:
        files = get_safetensors_metadata(source.hub_id, revision=source.revision).files_metadata
    except (errors.NotASafetensorsRepoError, errors.OfflineModeIsEnabled):
        return {}
    except Exception as error:  # The HTTP library, and so its errors, differ between releases.
        raise UndeterminedError(
            f"cannot fetch the safetensors headers of {plain(source.hub_id)}: {plain(error, 200)}"
        ) from None
    return {
        name: Header(tuple(tensor.shape), tensor.dtype)
        for file in files.values()
        for name, tensor in file.tensors.items()
    }


def read_headers(source: Source) -> Headers:
    """Empty where there is only a config."""
    files = _files(source.folder) if source.folder else []
    if not files and source.hub_id:
        return _on_the_hub(source)
    return {name: header for file in files for name, header in _in_file(file)}
