"""Replicated vision towers, on every rank: a model may give each its own copy of the images."""

import pytest

from moepad.harness.engine import free_port


def embed(engines, model, ranks):
    results = engines._run("embed", model, ranks, free_port(), ranks=ranks, module="rank_towers")
    return [each.value for each in results]


@pytest.mark.parametrize("name", ["llama-4", "step-3.7", "mimo-v2.5-omni", "qwen3-vl", "glm-4.5v"])
def test_every_rank_at_tp3_sees_what_tp1_sees(triton_engines, name):
    model = triton_engines.checkpoint(name) / "model"
    [(one, _)] = embed(triton_engines, model, 1)
    between_images = abs(one[0] - one[1]).max()
    for images, acted in embed(triton_engines, model, 3):
        assert "replicate-vision" in acted
        assert abs(images - one).max() < (0.1 if triton_engines.real else 1e-4) * between_images
