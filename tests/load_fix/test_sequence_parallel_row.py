"""A whole engine at TP2 x DP2 with expert parallelism, whose last steps decode one request."""

import pytest

from moepad.shared.settings import DISABLE

pytestmark = pytest.mark.fault("one-token-tp2-dp2-ep")
LAYOUT = {"data_parallel_size": 2, "enable_expert_parallel": True, "moe_backend": "triton"}


@pytest.mark.parametrize("disabled", ["", "sequence-parallel-row"], ids=["on", "off"])
def test_a_step_of_one_token(engines, either_mode, disabled):
    """vLLM traces its compiled graph on a large batch, so that is right either way."""
    folder = engines.checkpoint("deepseek-v3", first_k_dense_replace=0)
    served = engines.serve(folder, 4, env={DISABLE: disabled}, **LAYOUT, **either_mode)
    eager = "enforce_eager" in either_mode
    assert served.is_right == (not disabled or not eager)
    assert ("sequence-parallel-row" in served.effects) == (eager and not disabled)
