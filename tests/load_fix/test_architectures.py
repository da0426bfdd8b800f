"""Every architecture whose heads may be padded passes `moepad prove`'s proof of a whole model."""

from importlib.metadata import version

import pytest
from drafted_models import WITH_THEIR_OWN
from small_models import MODELS

from moepad.shared.architectures import PADDED
from tools import ROOT

_IS_PINNED = f"vllm=={version('vllm')}" in (ROOT / "constraints.txt").read_text().split()
WITH_A_DRAFT = WITH_THEIR_OWN if _IS_PINNED else ()
"""test_drafts.py proves these. On another release their drafts may not run on the CPU."""


def test_every_architecture_on_the_list_has_a_model_here():
    assert {architecture for architecture, *_ in MODELS.values()} == set(PADDED)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in WITH_A_DRAFT])
def test_tp3_matches_tp1(request, name):
    needs_triton = "deepseek-v4" in name or "flash-next" in name
    engines = request.getfixturevalue("triton_engines" if needs_triton else "engines")
    found = engines.passed(engines.checkpoint(name) / "model")
    assert {"pad-heads", "pad-vocab"} <= found.effects.keys()
    assert ("pad-mamba-heads" in found.effects) == bool(PADDED[MODELS[name][0]].state)


def test_a_shared_expert_under_sequence_parallelism(engines):
    """From 0.35, vLLM serves this model through Transformers, and is wrong here by itself."""
    engines.passed(engines.checkpoint("qwen2") / "model", "-tp 2 -dp 2 -ep")
