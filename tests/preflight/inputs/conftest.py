import json
import shutil
from pathlib import Path

import pytest

from moepad.cli.main import main

MODELS = Path(__file__).parents[1] / "models"


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    """Writes the files and checks the first. `moe.json` is a model that splits a group at TP8."""

    def check(files, *flags):
        monkeypatch.chdir(tmp_path)
        shutil.copy(MODELS / "gemma-4.json", "moe.json")
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        words = ["--gpu=b200", "--vllm=0.32.0", "--json", "--from", next(iter(files)), *flags]
        code = main(["check", *words])
        out, err = capsys.readouterr()
        return code, json.loads(out)["deployments"] if out else err

    return check
