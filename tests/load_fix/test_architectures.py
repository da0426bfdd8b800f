"""A whole engine of every architecture whose heads may be padded."""

import runpy
from pathlib import Path

import pytest

from moepad.shared.architectures import PADDED

MODELS = runpy.run_path(str(Path(__file__).parent.parent / "programs/small_models.py"))["MODELS"]


def test_every_architecture_on_the_list_has_a_model_here():
    assert {architecture for architecture, *_ in MODELS.values()} == set(PADDED)


def on_one_rank(engines, folder):
    try:
        return engines.serve(folder, 1)
    except RuntimeError as error:
        pytest.skip(f"this vLLM does not run it on one rank here: {str(error).splitlines()[0]}")


@pytest.mark.parametrize("name", MODELS)
def test_tp3_matches_tp1_and_transformers(engines, name):
    """The skips are for the sweep. On the pinned vLLM, --strict-skips makes each a failure."""
    folder, known = engines.checkpoint(name), PADDED[MODELS[name][0]]
    one, three = on_one_rank(engines, folder), engines.serve(folder, 3)
    assert not one.effects
    assert {"pad-heads", "pad-vocab"} <= three.effects.keys()
    assert ("pad-mamba-heads" in three.effects) == bool(known.state)
    assert three.distance_from(one) < (0.05 if engines.real else 1e-4)
    if not one.is_right:
        pytest.skip("this vLLM differs from Transformers on one rank too")
    assert three.is_right


def test_a_shared_expert_under_sequence_parallelism(engines):
    """From 0.35, vLLM serves this model through Transformers, and is wrong here by itself."""
    layout = {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_expert_parallel": True}
    layout["all2all_backend"] = "allgather_reducescatter"
    folder = engines.checkpoint("qwen2")
    assert on_one_rank(engines, folder).is_right and engines.serve(folder, 4, **layout).is_right
