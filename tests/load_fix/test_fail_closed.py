"""Once a fix has lifted one of vLLM's checks or moved a column, any doubt stops start-up."""

from dataclasses import replace

import pytest

from moepad.matrix.cases import BY_ID, INT4
from moepad.shared.settings import ALIGN, DISABLE, WIDTHS

pytestmark = pytest.mark.fault("align-ct-int4-384-tp2")
SPLIT, CUT = BY_ID["split-352-tp2"], BY_ID["align-ct-int4-384-tp2"]
GPTQ = replace(CUT, experts=replace(INT4, hidden=256, intermediate=384), backend="auto")
THIRDS = replace(CUT, experts=replace(INT4, quant="bf16", hidden=256, intermediate=512), tp=3)
THIRDS = replace(THIRDS, backend="triton")
HALVES = replace(THIRDS, tp=2)
FAST = {ALIGN: "fast"}


@pytest.fixture
def errors(in_ranks):
    def run(function, case, *args, **more):
        results = in_ranks(f"rank_fail_closed:{function}", case, *args, may_fail=True, **more)
        return "".join(result.error for result in results)

    return run


def test_fast_on_one_node_only_is_refused_with_each_ranks_columns(errors):
    case = replace(GPTQ, experts=replace(GPTQ.experts, intermediate=640), tp=4)
    error = errors("with_settings", case, [FAST, {}, {}, {}])
    assert "RefusedError" in error and "rank 0 has 0 to 192, rank 1 has 160 to 320" in error
    assert not errors("with_settings", case, [FAST, FAST | {WIDTHS: "equal"}] * 2)


@pytest.mark.parametrize("absent", [{"VLLM_PLUGINS": ""}, {DISABLE: "split-quant-group"}])
@pytest.mark.parametrize("case", [SPLIT, replace(SPLIT, tp=1, dp=2)], ids=["TP", "DP"])
def test_a_rank_without_the_fix_is_named_and_hangs_nothing(errors, case, absent):
    error = errors("with_settings", case, [{}, absent])
    assert "RefusedError" in error and "rank 1 did not say" in error


def test_a_layout_that_needs_no_fix_tells_no_rank_and_waits_for_none(in_ranks):
    results = in_ranks("rank_fail_closed:with_settings", HALVES, [{}, {"VLLM_PLUGINS": ""}])
    assert [result.value for result in results] == [[], []]


def test_an_unreadable_layer_stops_only_a_start_whose_size_check_was_lifted(errors, in_ranks):
    assert "RefusedError: moepad: align-shards has changed" in errors("unreadable", THIRDS)
    assert "is NOT applied" in in_ranks("rank_fail_closed:unreadable", HALVES)[0].log


@pytest.mark.parametrize("overridden", ["weight_loader", "_load_w2"])
def test_a_subclass_with_a_loader_of_its_own_is_refused_only_if_it_needs_a_plan(errors, overridden):
    for case in (SPLIT, THIRDS):
        assert "slices its experts itself" in errors("with_subclass", case, overridden)
    assert not errors("with_subclass", HALVES, overridden)


def test_a_loader_of_the_routers_is_no_obstacle_and_is_left_alone(in_ranks):
    assert in_ranks("rank_fail_closed:with_a_router_bias_that_has_a_loader", THIRDS)[0].value


def test_scales_that_pass_the_loader_by_are_refused(errors):
    assert "not loaded through vLLM's MoE loader" in errors("with_scales_written_directly", SPLIT)


def test_a_tensor_that_was_cut_elsewhere_is_refused_before_it_is_written(errors):
    error = errors("with_a_tensor_of_another_shape", THIRDS)
    assert "cannot shard w2_weight: its shape is (256, 171)" in error and "Assert" not in error


def test_a_kernel_is_known_by_its_class_and_an_unknown_one_never_fits(errors, in_ranks):
    assert in_ranks("rank_fail_closed:with_kernel", THIRDS, True)[0].value == 192
    assert "TritonExperts kernel takes are unknown" in errors("with_kernel", THIRDS, False)
    assert in_ranks("rank_fail_closed:with_kernel", HALVES, False)[0].value == 256


def test_a_transfer_backend_that_only_slices_is_refused_by_name(errors, in_ranks):
    assert "sharded_rdt" in errors("with_transfer_backend", THIRDS, "sharded_rdt")
    assert not errors("with_transfer_backend", THIRDS, "nccl")
    stock_runs = in_ranks("rank_fail_closed:with_transfer_backend", GPTQ, "sharded_rdt", env=FAST)
    assert stock_runs[0].value == 192
