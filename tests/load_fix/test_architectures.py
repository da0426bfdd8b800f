"""A whole engine of every architecture whose heads may be padded."""

import runpy
from pathlib import Path

import pytest

from moepad.shared.architectures import PADDED

MODELS = runpy.run_path(str(Path(__file__).parent.parent / "programs/small_models.py"))["MODELS"]


def test_every_architecture_on_the_list_has_a_model_here():
    assert {architecture for architecture, *_ in MODELS.values()} == set(PADDED)


@pytest.mark.parametrize("name", MODELS)
def test_tp3_matches_tp1_and_transformers(engines, name):
    folder, known = engines.checkpoint(name), PADDED[MODELS[name][0]]
    try:
        one = engines.serve(folder, 1)
    except RuntimeError as error:  # which on the pinned vLLM is a failure, by --strict-skips
        pytest.skip(f"this vLLM does not run it on one rank here: {str(error).splitlines()[0]}")
    three = engines.serve(folder, 3)
    assert not one.effects
    assert {"pad-heads", "pad-vocab"} <= three.effects.keys()
    assert ("pad-mamba-heads" in three.effects) == bool(known.state)
    assert one.is_right and three.is_right
    assert three.distance_from(one) < (0.05 if engines.real else 1e-4)
