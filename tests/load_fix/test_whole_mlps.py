"""GLM-5.3's dense MLP under sequence parallelism. test_whole_engines.py has Qwen3's shared one."""

from dataclasses import replace

import pytest

from moepad.matrix.cases import BY_ID
from moepad.shared.patching import module_exists
from moepad.shared.settings import DISABLE

LAYOUT = replace(BY_ID["shared-expert-tp2-dp2-ep"], part=None)


@pytest.mark.skipif(not module_exists("vllm.models.glm5next.nvidia"), reason="no such model")
@pytest.mark.parametrize("disabled", ["", "pad-dense"], ids=["on", "off"])
def test_each_rank_gets_the_output_of_its_own_tokens(in_turn, disabled):
    error = in_turn("rank_whole_mlps:as_in_vllm_0_30", LAYOUT, env={DISABLE: disabled})
    assert error > 0.5 if disabled else error < 1e-4
