from dataclasses import replace

import pytest

from moepad.matrix import runner
from moepad.matrix.cases import BY_ID, GPT_OSS
from moepad.shared.settings import AITER_SCOPE, DISABLE, STRICT

PLAIN, BIASED, W4A4 = (pytest.mark.fault(name) for name in ("w4a16", "w4a16-bias", "w4a4"))
LAYER = "model.layers.0.mlp.experts"
NARROW_GPT_OSS = replace(BY_ID["gpt-oss-aiter-tp8"], experts=replace(GPT_OSS, hidden=448))


def ours(snapshot):
    return next(fix for fix in snapshot["fixes"] if fix["id"] == "aiter-intermediate-pad")


@PLAIN
def test_it_says_once_what_it_did_and_holds_through_a_reload(in_ranks):
    [result] = in_ranks("rank_loading:load_twice", "w4a16", 2)
    assert (result.value["pad"], result.value["same"], ours(result.value)["layers"]) == (0, True, 2)
    [line] = [line for line in result.log.splitlines() if "intermediate-pad took effect" in line]
    assert "576 live of 640" in line
    assert "128 extra columns, 64 of them live" in line
    assert f"{AITER_SCOPE}=bias-free" in line


@pytest.mark.parametrize(
    ("case", "pads"),
    [
        pytest.param(BY_ID["w4a16"], [0], marks=PLAIN),
        pytest.param(BY_ID["a4w4-dsv4-opt-in"], [0], marks=pytest.mark.fault("a4w4-dsv4-opt-in")),
        (replace(BY_ID["w4a4"], tp=2), [64, 64]),
        # 192 columns are padding, but a vLLM that doubles can declare only 128 or 256.
        pytest.param(replace(NARROW_GPT_OSS, tp=1), [128], marks=PLAIN),
    ],
    ids=["w4a16", "opt-in", "w4a4-tp2", "gpt-oss-tp1"],
)
def test_bias_free_scope(in_ranks, case, pads):
    results = in_ranks("rank_loading:load_twice", case, env={AITER_SCOPE: "bias-free"})
    assert [result.value["pad"] for result in results] == pads


@BIASED
def test_hidden_pad_stays(cpu_host):
    result = runner.run_case(
        cpu_host, replace(BY_ID["w4a16-bias"], experts=replace(GPT_OSS, intermediate=192))
    )
    [(hidden_pad, intermediate_pad)] = result.stock.pads
    assert (hidden_pad, intermediate_pad > 0, result.fixed.pads) == (128, True, [(128, 0)])


@PLAIN
def test_a_padded_layer_of_another_scheme_keeps_its_pad(in_ranks):
    assert in_ranks("rank_loading:other_scheme_on_aiter", "w4a16")[0].value == (None, 128)


@pytest.mark.parametrize(
    ("name", "tensor", "index", "value"),
    [
        ("w4a16", "w13_weight", (3, 576, 0), 1),
        ("w4a16", "w13_weight", (0, 640 + 639, 511), 0x10),
        ("w4a16", "w2_weight", (1, 1023, 288), 1),
        ("w4a16", "w2_weight_scale", (0, 0, 18), 0xFF),
        ("w4a4", "w13_weight_scale", (0, 600, 3), 0xFF),
        ("w4a16-bias", "w13_weight", (0, 2 * 192, 0), 1),
        ("w4a16-bias", "w13_bias", (2, 511), float("nan")),
    ],
)
def test_one_dirty_byte_is_named_and_left_as_it_is(
    in_ranks, stock_fails, name, tensor, index, value
):
    if not stock_fails(name):
        pytest.skip(f"this vLLM does not fail {name}")
    [result] = in_ranks("rank_loading:dirty_load", name, tensor, index, value, False, True)
    assert result.value["zero_fill"] == {LAYER: f"dirty: {tensor}"}
    assert result.value["untouched"]
    assert f"{LAYER}: the intermediate padding of {tensor} is not clean" in result.log


@pytest.mark.parametrize(
    "case",
    [BY_ID["w4a4"], NARROW_GPT_OSS, pytest.param(BY_ID["split-704-tp4-aiter"], marks=PLAIN)],
    ids=["quark's scales of 1", "gpt-oss's blocks", "resharded groups"],
)
def test_real_loads_are_clean_even_in_strict_mode(in_ranks, case):
    for result in in_ranks("rank_loading:dirty_load", case, env={STRICT: "1"}):
        assert result.value["zero_fill"] == {LAYER: "clean"}


def test_streamed_gpt_oss_experts_are_clean(in_ranks):
    results = in_ranks(
        "rank_loading:streamed_load", replace(NARROW_GPT_OSS, tp=2), env={STRICT: "1"}
    )
    findings, believed, filled = zip(*(result.value for result in results), strict=True)
    assert believed == filled and sum(filled) == 2880
    assert findings[-1] == {LAYER: "clean"}


def test_dirty_padding_is_refused(in_ranks):
    """On the default backend, whether vLLM or the fix declares 0."""
    dirt = ("w2_weight", (0, 0, 300))
    [result] = in_ranks("rank_loading:dirty_load", "w4a16", *dirt, may_fail=True)
    assert result.error.startswith(f"RefusedError: moepad: {LAYER}")
    assert "w2_weight is not clean" in result.error


@BIASED
def test_a_dummy_load_is_never_refused(in_ranks):
    arguments = (None, None, None, True)
    [result] = in_ranks("rank_loading:dirty_load", "w4a16-bias", *arguments, env={STRICT: "1"})
    assert result.value["zero_fill"] == {LAYER: "dummy"}


@pytest.mark.fault("w4a16", "reload-trtllm")
def test_a_reload_is_checked_too(in_ranks):
    env = {DISABLE: "reload-padding"}
    [result] = in_ranks("rank_loading:load_twice", "w4a16", env=env, may_fail=True)
    assert "RefusedError" in result.error and "padding of w13_weight" in result.error


def test_situ_is_not_checked(in_ranks):
    [result] = in_ranks("rank_loading:dirty_load", "control-situ", "w2_weight", (0, 0, 300))
    assert (result.value["zero_fill"], ours(result.value)["layers"]) == ({}, 0)


def test_measuring_the_pad_leaves_aiters_op_to_other_threads(in_ranks):
    [result] = in_ranks("rank_aiter_intermediate_pad:call_during_a_measurement", "w4a16-bias")
    assert result.value == (["the op's answer"], True)


def test_a_failed_import_is_never_guessed_around_in_silence(in_ranks):
    arguments = ("rank_aiter_intermediate_pad:load_without_module", "w4a16-bias")
    [result] = in_ranks(*arguments, "aiter")
    assert result.value == "installed" and "cannot be measured" in result.log
    [result] = in_ranks(*arguments, "other", may_fail=True)
    assert "RefusedError" in result.error and "is NOT applied" in result.error
