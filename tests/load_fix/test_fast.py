"""VLLM_MOEPAD_ALIGN=fast. test_on_real_kernels.py and the hunt run it on a GPU."""

from dataclasses import replace
from pathlib import Path

import pytest

from moepad.harness.process.host import STOCK
from moepad.harness.spec import Experts
from moepad.matrix.cases import BY_ID
from moepad.shared.settings import ALIGN, DISABLE

pytestmark = pytest.mark.fault("align-ct-int4-384-tp2")
FAST = {ALIGN: "fast"}
RELEASED = Path(__file__).parents[1] / "stored/shards-cda9798"


def layout(quant, size, tp=2, count=1):
    case, backend = BY_ID["align-ct-int4-384-tp2"], "triton" if "fp8" in quant else "auto"
    return replace(case, experts=Experts(quant, 128, size, count, 1), tp=tp, backend=backend)


@pytest.mark.parametrize(
    ("case", "stock", "fast", "on_marlin"),
    [
        (layout("gptq-int4", 384), 192, 192, True),
        (layout("awq-int4", 640, 4), 160, 192, True),
        (layout("gptq-int4", 384, 4), 96, 128, True),
        (layout("gptq-int4", 128, 4), 32, 32, False),
        (layout("gptq-int4", 512), 256, 256, True),
    ],
    ids=["half a group", "halves, then zeros", "whole groups", "would double", "aligned"],
)
def test_only_fast_touches_a_layout_that_stock_runs_and_only_where_it_pays(
    in_ranks, case, stock, fast, on_marlin
):
    plain, needed, chosen = (
        in_ranks("rank_align_shards:build", case, env=env)[0].value for env in (STOCK, {}, FAST)
    )
    assert plain == needed and needed[1] == stock
    assert (chosen[1], "WNA16" not in chosen[0]) == (fast, on_marlin)


def test_a_layer_with_a_group_size_of_its_own_keeps_whole_groups(in_ranks):
    own = {"dynamic": {"+:.*experts.*": {"group_size": 128}}}
    results = in_ranks("rank_align_shards:build", layout("gptq-int4", 384), "auto", own, env=FAST)
    assert [result.value[1] for result in results] == [256, 128]


def test_each_gemm_gets_its_own_tiles_and_only_then_is_that_logged(in_turn):
    tiles, once_loaded, [effect] = in_turn(
        "rank_fast:launches", layout("fp8-block", 384, count=8), env=FAST
    )
    assert tiles == [(32, 8), (128, 3)]
    assert once_loaded == [] and "192 columns in blocks of 64" in effect


@pytest.mark.parametrize(
    ("env", "hopper"),
    [
        ({}, True),
        (FAST, False),
        (FAST | {DISABLE: "align-shards"}, True),
        (FAST | {"VLLM_TUNED_CONFIG_FOLDER": "tuned"}, True),
    ],
    ids=["by default", "another card", "turned off", "the operator's own tuning"],
)
def test_otherwise_triton_keeps_vllms_tiles(in_turn, env, hopper):
    case = layout("fp8-block", 384, count=8)
    stock = in_turn("rank_fast:launches", case, env=STOCK)
    assert in_turn("rank_fast:launches", case, hopper, env=env) == stock


@pytest.mark.parametrize(
    ("name", "quant", "digests"),
    [
        ("int4", "gptq-int4", ["d3560f0fb84aa896", "7c2054420a5e64ba"]),
        ("fp8-block", "fp8-block", ["0fc2efca1232d5dd", "454c566c640fc477"]),
    ],
)
def test_shards_that_a_release_padded_under_fast_load_whole(in_ranks, name, quant, digests):
    """The digests are those of the layers that they were saved from."""
    arguments = ("rank_other_loads:load_shards", layout(quant, 384), RELEASED / name)
    assert [result.value for result in in_ranks(*arguments, env=FAST)] == digests


def test_shards_in_half_groups_load_whole(in_ranks, tmp_path):
    saved, loaded = (
        in_ranks(f"rank_other_loads:{step}_shards", layout("awq-int4", 384), tmp_path, env=FAST)
        for step in ("save", "load")
    )
    assert '"finer": 2' in (tmp_path / "moepad-pp-0-tp-0.json").read_text()
    assert [result.value for result in loaded] == [result.value for result in saved]


def test_shards_that_fast_left_alone_when_they_were_saved_load_whole(in_ranks, tmp_path):
    case = layout("gptq-int4", 128)
    saved = in_ranks("rank_other_loads:save_shards", case, tmp_path)
    loaded = in_ranks("rank_other_loads:load_shards", case, tmp_path, 0, env=FAST)
    assert [result.value for result in loaded] == [result.value for result in saved]
