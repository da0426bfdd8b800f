import json
import os
from pathlib import Path

import pytest

from moepad.cli.main import main

HERE = Path(__file__).parent
FORMATS = json.loads((HERE / "quantisations.json").read_text())


@pytest.fixture(autouse=True)
def no_vllm_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith("VLLM_"):
            monkeypatch.delenv(name)


@pytest.fixture
def model(tmp_path):
    """`model("gemma-4 bf16", hidden_size=64)` is a folder with that config, changed so."""

    def write(spec, **changes):
        name, _, format = spec.partition(" ")
        config = json.loads((HERE / "models" / f"{name}.json").read_text())
        text = config.get("text_config", config)
        if format:
            text.pop("quantization_config", None)
            config["quantization_config"] = FORMATS[format]
        for key, value in changes.items():
            (config if key == "quantization_config" else text)[key] = value
        folder = tmp_path / "model"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config, indent=1))
        return folder

    return write


@pytest.fixture
def run(capsys):
    """The command's exit code, stdout and stderr. Words in a string are split."""

    def run(source, words="", *more):
        code = main(["check", str(source), *words.split(), *more])
        return code, *capsys.readouterr()

    return run
