"""Whole engines of GLM-5 under TP and pipeline parallelism together."""

import pytest

from moepad.shared.settings import DISABLE

pytestmark = pytest.mark.fault("stages-tp2-pp2")
FIX = "pipeline-partial-sums"


@pytest.mark.parametrize(("tp", "disabled"), [(3, ""), (2, FIX)], ids=["on", "off"])
def test_two_stages_give_what_one_rank_does(engines, tp, disabled):
    folder = engines.checkpoint("glm-5")
    distance, effects = engines.stages_beside_one_rank(folder, tp, {DISABLE: disabled})
    assert (distance < (0.2 if engines.real else 1e-3)) == (FIX in effects) == (not disabled)
