"""MiniMax-M2's norm, which asks AITER's all-reduce by itself. The matrix has vLLM's fused norm."""

import pytest

from moepad.matrix.cases import BY_ID
from moepad.shared.patching import module_exists
from moepad.shared.settings import DISABLE

pytestmark = pytest.mark.fault("all-reduce-tp3")


@pytest.mark.skipif(
    not module_exists("vllm.distributed.device_communicators.aiter_custom_all_reduce"),
    reason="this vLLM's communicator has no all-reduce of AITER's",
)
@pytest.mark.parametrize("disabled", ["", "aiter-all-reduce"], ids=["on", "off"])
def test_a_disabled_all_reduce_is_not_asked(in_turn, disabled):
    case, env = BY_ID["all-reduce-tp3"], {DISABLE: disabled}
    assert in_turn("rank_aiter_all_reduce:asked_by_minimax", case, env=env) == bool(disabled)
