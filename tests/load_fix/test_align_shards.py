"""What the matrix's cases leave unsaid. The hunt runs these layouts on real kernels."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy
import pytest

from moepad.harness.process.host import STOCK
from moepad.matrix import runner
from moepad.matrix.cases import BY_ID, INT4
from moepad.shared.settings import ALIGN, DISABLE, WIDTHS

pytestmark = pytest.mark.fault("align-ct-int4-384-tp2")
CUT = BY_ID["align-ct-int4-384-tp2"]
BUILD = "rank_align_shards:build"
FAST = {ALIGN: "fast"}


def layout(quant, size, tp, backend="auto", **more):
    return replace(
        CUT, experts=replace(INT4, quant=quant, intermediate=size), tp=tp, backend=backend, **more
    )


def test_more_ranks_than_groups_leaves_the_last_ones_empty(in_ranks):
    shares = [result.value[1:] for result in in_ranks(BUILD, layout("ct-int4", 256, 4))]
    assert [(width, len(columns)) for width, columns in shares] == [(128, 128)] * 2 + [(128, 0)] * 2


def test_the_fuller_rank_changes_from_layer_to_layer(in_ranks):
    results = in_ranks("rank_align_shards:widths_of_two_layers", CUT)
    assert [result.value for result in results] == [[256, 128], [128, 256]]


def test_without_the_scales_fix_no_rank_is_left_with_one_group(cpu_host):
    result = runner.run_case(
        cpu_host, layout("ct-int4", 128, 2, "marlin"), env={DISABLE: "int4-w13-scales"}
    )
    assert result.verdict == "mended"
    assert "a width of 256" in result.fixed.effects["align-shards"][0]


def test_it_has_taken_effect_only_once_its_loader_has_run(in_ranks):
    program = "rank_align_shards:effects_by_step"
    assert in_ranks(program, CUT, True)[0].value == (0, 1)
    assert (
        "not loaded through vLLM's MoE loader"
        in in_ranks(program, CUT, False, may_fail=True)[0].error
    )
    assert in_ranks(program, CUT, False, "dummy")[0].value == (0, 0)


def test_the_first_attempts_weights_are_gone_before_the_second_has_any(in_ranks):
    program = "rank_align_shards:weights_alive_at_each_creation"
    assert in_ranks(program, "align-ct-mxfp4-704-tp2")[0].value == [0, 0]


def test_an_error_that_is_not_about_the_size_stays_vllms_own(in_ranks):
    case = replace(CUT, backend="deep_gemm")
    stock, fixed = (in_ranks(BUILD, case, env=env, may_fail=True)[0].error for env in (STOCK, {}))
    assert stock == fixed != ""


def test_a_model_that_slices_for_itself_is_refused_with_the_layouts_that_work(in_ranks):
    error = in_ranks("rank_align_shards:with_own_loader", CUT, may_fail=True)[0].error
    for words in (
        "RefusedError",
        "slices its experts itself",
        "--enable-expert-parallel",
        "one of 1, 3.",
    ):
        assert words in error


def test_inklings_loader_takes_no_padding_so_its_shards_are_not_aligned(in_ranks):
    if not Path(find_spec("vllm").origin).with_name("models").joinpath("inkling").is_dir():
        pytest.skip("this vLLM has no Inkling")
    program, stock = "rank_align_shards:as_inkling", {"env": STOCK, "may_fail": True}
    whole, padded = (in_ranks(program, layout("mxfp4", size, 2), **stock) for size in (512, 320))
    assert not any(result.error for result in whole)
    assert any("exceeds dimension size" in result.error for result in padded)
    assert "slices its experts itself" in in_ranks(program, CUT, may_fail=True)[0].error


def test_activation_ordering_is_never_aligned(in_ranks):
    case = layout("gptq-int4", 640, 8, "marlin")
    results = in_ranks(BUILD, case, "auto", {"desc_act": True}, may_fail=True)
    assert all(result.error for result in results)
    assert any("ordering" in result.error or "desc_act" in result.error for result in results)


def test_awqs_fallback_under_ep_is_refused_before_it_crashes(in_ranks):
    case = layout("awq-int4", 512, 2, ep=True, vendor="amd", backend="triton")
    assert "Drop --enable-expert-parallel" in in_ranks(BUILD, case, may_fail=True)[0].error
    crash = in_ranks("rank_align_shards:effects_by_step", case, True, env=STOCK, may_fail=True)
    assert any("IndexError" in result.error for result in crash)


def test_a_format_that_vllm_cannot_convert_is_refused_only_while_it_cannot(in_ranks):
    arguments = ("rank_align_shards:without_a_gate", layout("ct-mxfp4", 512, 1, "marlin"))
    [stock], [fixed] = (in_ranks(*arguments, False, env=env, may_fail=True) for env in (STOCK, {}))
    assert "AssertionError" in stock.error and "built\n" in stock.log
    assert "without a gate" in fixed.error and "built\n" not in fixed.log
    assert in_ranks(*arguments, True)[0].value == 512


def test_a_layer_that_was_converted_on_trial_is_split_as_stock_built_it(in_ranks):
    arguments = ("rank_align_shards:shapes_without_a_gate", layout("mxfp4", 608, 2, "marlin"))
    stock, fixed = (in_ranks(*arguments, env=env)[0].value for env in (STOCK, {}))
    assert fixed == (stock[0], "split-quant-group")


@pytest.mark.parametrize("fused", [False, True], ids=["gate and up apart", "fused"])
def test_a_shared_experts_fp8_blocks(in_ranks, fused):
    arguments = ("rank_align_shards:shared_expert", layout("fp8-block", 512, 2), 384, fused)
    assert "not divisible by" in in_ranks(*arguments, env=STOCK, may_fail=True)[0].error
    parts, wholes = zip(*(result.value for result in in_ranks(*arguments)), strict=True)
    numpy.testing.assert_allclose(sum(parts), wholes[0], atol=1e-3)


def test_scales_that_a_loader_repeats_for_each_row_of_a_block(in_ranks):
    results = in_ranks("rank_align_shards:scales_in_small_blocks", layout("fp8-block", 512, 2), 96)
    assert [result.value for result in results] == [[1, 2, 11, 12], [3, 0, 13, 0]]


def test_equal_widths_can_be_asked_for(in_ranks):
    results = in_ranks("rank_align_shards:widths_of_two_layers", CUT, env={WIDTHS: "equal"})
    assert [result.value for result in results] == [[256, 256]] * 2


def test_fp8_that_aiter_may_run_is_padded_only_with_fast(in_ranks):
    case = BY_ID["align-fp8-192-aiter"]
    case = replace(case, experts=replace(case.experts, intermediate=320))
    assert [in_ranks(BUILD, case, env=env)[0].value[1] for env in ({}, FAST)] == [320, 384]
