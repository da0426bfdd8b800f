"""Weights that come by another way than the first load from a checkpoint."""

from dataclasses import replace
from pathlib import Path

import pytest

from moepad.harness.process.host import STOCK
from moepad.harness.spec import Experts
from moepad.matrix.cases import BY_ID
from moepad.shared.patching import module_exists
from moepad.shared.settings import STRICT, WIDTHS

pytestmark = pytest.mark.fault("split-352-tp2")
SPLIT, CUT = BY_ID["split-352-tp2"], BY_ID["align-ct-int4-384-tp2"]
NO_ROOM = BY_ID["split-nvfp4-1856-tp8"]  # which runs without align-shards
NO_ROOM = replace(NO_ROOM, tp=2, experts=replace(NO_ROOM.experts, intermediate=464))


MXFP6 = (
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe."
    "compressed_tensors_moe_w6a8_mxfp6"
)
STORED = Path(__file__).parents[1] / "stored/shards-a7f41f7"
SAVED = {
    "split-quant-group": replace(SPLIT, experts=Experts("mxfp4", 64, 160, 1, 1), backend="marlin"),
    "own-widths": replace(CUT, experts=Experts("ct-int4-g32", 128, 160, 1, 1)),
    "thirds": replace(CUT, experts=Experts("bf16", 32, 100, 1, 1), tp=3, backend="triton"),
}


@pytest.mark.parametrize("name", SAVED)
def test_shards_that_a_released_version_saved_load_whole(in_ranks, name):
    results = in_ranks("rank_other_loads:stored_shards", SAVED[name], STORED / name)
    assert [result.value for result in results] == [(True, 1)] * SAVED[name].tp


@pytest.fixture
def shards(in_ranks, tmp_path):
    def save_then_load(case, saved_with=None, record=True, loaded_with=None, may_fail=False):
        saved = in_ranks("rank_other_loads:save_shards", case, tmp_path, env=saved_with)
        for file in () if record else tmp_path.glob("moepad-*.json"):
            file.unlink()
        arguments = {"env": loaded_with, "may_fail": may_fail}
        loaded = in_ranks("rank_other_loads:load_shards", case, tmp_path, **arguments)
        assert may_fail or [r.value for r in loaded] == [r.value for r in saved]
        return "".join(result.error for result in loaded)

    return save_then_load


@pytest.mark.parametrize(
    ("case", "saved_with", "record"),
    [(SPLIT, {}, True), (SPLIT, {}, False), (CUT, {}, True), (CUT, {WIDTHS: "equal"}, False)],
    ids=["split", "split, by an earlier release", "own widths", "aligned, by an earlier release"],
)
def test_saved_shards_load_whole(shards, case, saved_with, record):
    assert not shards(case, saved_with, record)


def test_shards_of_equal_widths_load_where_the_kernel_now_takes_own_ones(shards):
    assert not shards(CUT, {WIDTHS: "equal"}, loaded_with={WIDTHS: "own"})


@pytest.mark.parametrize(
    ("case", "saved_with", "words"),
    [(SPLIT, STOCK, "has 176 columns"), (CUT, {}, "its shape is")],
    ids=["by stock vLLM", "own widths, without their record"],
)
def test_shards_with_other_columns_are_refused(shards, case, saved_with, words):
    error = shards(case, saved_with, record=False, may_fail=True)
    assert "RefusedError" in error and words in error


def test_a_damaged_record_is_named(in_ranks, tmp_path):
    for rank in (0, 1):
        (tmp_path / f"moepad-pp-0-tp-{rank}.json").write_text('{"schema": 1')
    results = in_ranks("rank_other_loads:load_shards", CUT, tmp_path, may_fail=True)
    assert any("cannot read moepad-pp-0-tp-" in result.error for result in results)


@pytest.mark.parametrize("case", [SPLIT, CUT], ids=["split", "aligned"])
def test_weights_from_the_preload_daemon_are_refused(in_ranks, case):
    results = in_ranks("rank_other_loads:from_the_daemon", case, may_fail=True)
    assert any("RefusedError" in r.error and "ipc_cache" in r.error for r in results)


@pytest.mark.parametrize(
    ("case", "load_format", "transfer", "words"),
    [
        (CUT, "auto", "nccl", ""),
        (CUT, "tensorizer", "", ""),  # stock vLLM has no tensors of these shapes
        (SPLIT, "tensorizer", "", "do not say whether they were sharded as stock"),
        (CUT, "model_share", "", "--load-format model_share is not known"),
        (CUT, "auto", "connex", "backend connex is not known"),
        (SPLIT, "dummy", "a_later_one", "backend a_later_one is not known"),
    ],
)
def test_only_known_ways_in_reach_a_resharded_layer(in_ranks, case, load_format, transfer, words):
    results = in_ranks("rank_other_loads:built_for", case, load_format, transfer, may_fail=True)
    errors = "".join(result.error for result in results)
    assert words in errors if words else [r.value for r in results] == ["align-shards"] * 2


def test_any_way_in_reaches_a_layer_that_is_left_alone(in_ranks):
    case = BY_ID["control-whole-groups"]
    assert in_ranks("rank_other_loads:built_for", case, "model_share", "connex")[0].value == ""


def test_a_reload_that_passed_the_loader_by_is_refused(in_ranks):
    results = in_ranks("rank_other_loads:processed_again", SPLIT, may_fail=True)
    assert any("RefusedError" in r.error and "sharded elsewhere" in r.error for r in results)


@pytest.mark.skipif(not module_exists(MXFP6), reason="this vLLM has no MXFP6")
def test_mxfp6_is_cut_between_its_groups(in_ranks):
    case = replace(CUT, experts=Experts("ct-mxfp4", 128, 160), backend="humming")
    found = [result.value for result in in_ranks("rank_other_loads:mxfp6_columns", case)]
    assert found == [[[1, 2, 3, 0]] * 3, [[4, 5]] * 3]


def test_a_dummy_start_takes_effect_and_is_read_only_with_real_weights(in_ranks):
    found = in_ranks(
        "rank_other_loads:dummy_then_real", replace(BY_ID["split-704-tp4-aiter"], tp=4)
    )
    assert found[-1].value == [(0, "dummy"), (1, "clean")]


def test_a_layout_that_only_warned_for_dummies_refuses_real_weights(in_ranks):
    results = in_ranks("rank_other_loads:dummy_then_real", NO_ROOM, may_fail=True)
    assert any("RefusedError" in r.error and "no whole number" in r.error for r in results)


def test_an_encoder_only_server_starts_but_its_experts_take_no_weights(in_ranks):
    in_ranks("rank_other_loads:encoder_only", NO_ROOM, False, env={STRICT: "1"})
    results = in_ranks("rank_other_loads:encoder_only", NO_ROOM, True, may_fail=True)
    assert any("no whole number" in result.error for result in results)


def test_a_model_that_widens_its_experts_itself_gets_whole_groups(in_ranks):
    case = replace(SPLIT, tp=2, dp=2, experts=replace(SPLIT.experts, intermediate=192))
    found = [result.value for result in in_ranks("rank_other_loads:widened", case, 256)]
    columns = (range(64), range(64, 128), range(128, 160), range(160, 192))
    assert found == [(len(each), each, "split-quant-group") for each in columns]


@pytest.mark.fault("reload-trtllm")
def test_a_log_line_never_aborts_a_reload(in_ranks):
    case = replace(BY_ID["split-352-tp2"], tp=1)
    [effect] = in_ranks("rank_other_loads:sizes_that_make_no_sense", case)[0].value
    assert "does not tell" in effect


@pytest.mark.fault("w4a4")
def test_a_subclass_of_aiter_experts_with_its_own_apply(in_ranks):
    found = in_ranks("rank_other_loads:subclass_with_its_own_apply", "w4a4", env={STRICT: "1"})
    assert found[0].value == ("installed", 1, 0)
