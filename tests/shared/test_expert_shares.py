"""The planner for experts that the ranks of expert parallelism do not divide."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moepad.shared.expert_shares import Spread, plan_shares
from moepad.shared.kernels import BY_BACKEND

TRITON, CUTLASS, TRTLLM = map(BY_BACKEND.get, ("TRITON", "FLASHINFER_CUTLASS", "FLASHINFER_TRTLLM"))
EXPERTS, RANKS = st.integers(1, 1024), st.integers(1, 72)
KERNELS = st.sampled_from(list(BY_BACKEND.values()))
ALL2ALL = st.sampled_from(
    ["", "allgather_reducescatter", "deepep_low_latency", "mori", "flashinfer_nvlink_two_sided"]
)


@given(EXPERTS, RANKS, KERNELS, ALL2ALL)
def test_equal_shares_are_left_alone(share, ranks, kernel, all2all):
    spread = Spread(share * ranks, ranks, kernel, all2all=all2all, lora=True, gpt_oss=True)
    assert plan_shares(spread) is None


@given(EXPERTS, RANKS, KERNELS, ALL2ALL)
def test_whatever_reads_no_map_gets_equal_shares_and_few_spares(experts, ranks, kernel, all2all):
    shares = plan_shares(Spread(experts, ranks, kernel, all2all=all2all))
    if kernel.reads_expert_map and all2all in ("", "allgather_reducescatter"):
        assert shares is None
    else:
        spares = shares.spares if shares else 0
        assert (experts + spares) % ranks == 0 and spares < 4 * ranks


@pytest.mark.parametrize(
    ("spread", "spares"),
    [
        (Spread(128, 3, CUTLASS), 1),
        (Spread(128, 3, TRITON, all2all="deepep_high_throughput"), 1),
        (Spread(128, 3, TRTLLM), 4),  # which counts the experts in fours
        (Spread(128, 3, TRITON, lora=True), 0),
        (Spread(128, 3, TRITON, gpt_oss=True), 0),
    ],
)
def test_the_spares_of_128_experts_on_three_ranks(spread, spares):
    shares = plan_shares(spread)
    assert (shares.spares, shares.tells_kernel, shares.obstacle) == (spares, False, "")


def test_a_kernel_that_routes_by_itself_gets_no_spares():
    shares = plan_shares(Spread(128, 3, TRTLLM, monolithic=True))
    assert shares.tells_kernel and not shares.spares


def test_what_cannot_be_mended_is_named():
    assert plan_shares(Spread(128, 3, CUTLASS, lora=True)).obstacle == "--enable-lora"
    assert "round_robin" in plan_shares(Spread(128, 4, CUTLASS, round_robin=True)).obstacle
    assert plan_shares(Spread(128, 3, TRITON, round_robin=True)) is None
