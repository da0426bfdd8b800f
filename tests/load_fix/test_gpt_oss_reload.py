"""A whole gpt-oss engine in BF16, whose weights are scrambled and then reloaded."""

import pytest

from moepad.shared.settings import DISABLE

pytestmark = pytest.mark.fault("gpt-oss-bf16-reload")
LAYERWISE = {"VLLM_RELOAD_MODE": "layerwise"}
"""From 0.36 a model without quantisation reloads in place by default, which has no such fault."""


@pytest.mark.parametrize("disabled", ["", "gpt-oss-reload"], ids=["on", "off"])
def test_a_reload_restores_the_experts_and_the_sinks(engines, either_mode, disabled):
    folder = engines.checkpoint("gpt-oss")
    served = engines.serve(
        folder, 1, then="reload", env={DISABLE: disabled, **LAYERWISE}, **either_mode
    )
    assert served.is_right == (not disabled)
    assert ("gpt-oss-reload" in served.effects) == (not disabled)


def test_with_padded_heads(engines):
    served = engines.serve(engines.checkpoint("gpt-oss"), 3, then="reload", env=LAYERWISE)
    assert served.is_right and {"gpt-oss-reload", "pad-heads"} <= served.effects.keys()


def test_a_first_load_is_left_alone(engines):
    served = engines.serve(engines.checkpoint("gpt-oss"), 1)
    assert served.is_right and not served.effects
