"""Whole engines of GLM-5 under TP and pipeline parallelism together."""

import pytest

from moepad.harness.lanes import CPU
from moepad.matrix import runner
from moepad.matrix.cases import BY_ID
from moepad.shared.settings import DISABLE

pytestmark = pytest.mark.fault("stages-tp2-pp2")
FIX = "pipeline-partial-sums"


@pytest.mark.parametrize(("tp", "disabled"), [(3, ""), (2, FIX)], ids=["on", "off"])
def test_two_stages_give_what_one_rank_does(engines, tp, disabled):
    folder = engines.checkpoint("glm-5")
    distance, effects = engines.stages_beside_one_rank(folder, tp, {DISABLE: disabled})
    assert (distance < (0.2 if engines.real else 1e-3)) == (FIX in effects) == (not disabled)


def test_it_claims_nothing_on_a_vllm_that_decides_elsewhere(edited_vllm, make_host):
    renamed = ("distributed/parallel_state.py", "_should_use_all_gather", "_sends_slices")
    with make_host(CPU, edited_vllm(renamed)) as host:
        fixed = runner.run_case(host, BY_ID["stages-tp2-pp2"]).fixed
    assert FIX not in fixed.effects and fixed.guard_findings == [FIX]
