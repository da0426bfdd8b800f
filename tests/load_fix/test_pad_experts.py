"""Experts that the ranks of expert parallelism do not divide: whole engines, and every load path.

On the CPU, FlashInfer's CUTLASS kernel is a stand-in that works out its first expert as the real
one does.
"""

import shutil
from dataclasses import replace

import pytest

from moepad.matrix.cases import BY_ID, EIGHT
from moepad.shared.settings import DISABLE

pytestmark = pytest.mark.fault("ep3-bf16-cutlass")
ON_TRITON = {"enable_expert_parallel": True, "moe_backend": "triton"}
ON_FLASHINFER = ON_TRITON | {"moe_backend": "flashinfer_cutlass"}
OFF = {DISABLE: "pad-experts"}
LAYER = replace(BY_ID["ep3-bf16-cutlass"], experts=replace(EIGHT, hidden=384, intermediate=128))
ON_DEEPEP = replace(LAYER, tp=1, dp=3, backend="triton", experts=replace(LAYER.experts, hidden=256))
PATHS = ("cold", "dummy_then_real", "layerwise", "direct", "planned", "sparse", "sleep_and_wake")


@pytest.fixture
def eight(engines):
    """Three ranks hold 3, 3 and 2 of its experts. With the last one short, stock reads from 4."""
    return engines.checkpoint("qwen3", num_experts=8, num_experts_per_tok=8)


@pytest.mark.parametrize("dp", [1, 3], ids=["TP3", "DP3"])
def test_an_engine_is_right_only_with_the_fix(engines, eight, dp):
    settings = ON_FLASHINFER | {"data_parallel_size": dp}
    served = engines.serve(eight, 3, **settings)
    assert served.is_right and "pad-experts" in served.effects
    assert served.guard["verdict"] != "broken"
    settings["enable_flashinfer_autotune"] = False  # it would look for 8 experts among 6, for ever
    assert not engines.serve(eight, 3, env=OFF, **settings).is_right


def test_a_reload_restores_scrambled_weights(engines, eight):
    assert engines.serve(eight, 3, then="reload", **ON_FLASHINFER).is_right


def test_a_rank_that_reads_only_its_own_experts_reads_its_new_share(engines):
    folder = engines.checkpoint("qwen3", num_experts=7, num_experts_per_tok=7)  # 3, 2, 2 at first
    assert engines.serve(folder, 3, enable_ep_weight_filter=True, **ON_FLASHINFER).is_right


@pytest.mark.fault("gpt-oss-bf16-reload")
def test_gpt_oss_loads_uneven_shares(engines):
    folder = engines.checkpoint("gpt-oss")
    served = engines.serve(folder, 3, then="reload", **ON_TRITON)
    assert served.is_right and "pad-experts" in served.effects
    assert not engines.serve(
        folder, 3, env=OFF, **ON_TRITON
    ).is_right  # one expert fills two places


def test_triton_keeps_every_bit_and_loads_the_shards_that_were_saved(engines, eight, tmp_path):
    before = engines.serve(eight, 3, then=tmp_path, env=OFF, **ON_TRITON)
    shutil.copy(eight / "model/config.json", tmp_path)
    after = engines.serve(eight, 3, tmp_path, load_format="sharded_state", **ON_TRITON)
    assert after.is_right and "pad-experts" not in after.effects
    assert after.distance_from(before) <= 0.01 * engines.real


@pytest.mark.parametrize("model", ["", "Granite", "Llama-4", "Gemma-4", "Qwen3-VL"])
def test_every_load_path_puts_each_expert_where_the_kernel_looks(in_turn, model):
    # vLLM cannot plan a reload of Llama-4 under any expert parallelism, and says so.
    paths = [path for path in PATHS if (model, path) != ("Llama-4", "planned")]
    found = in_turn("rank_pad_experts:held_experts", LAYER, model, paths)
    assert {"cold", "layerwise"} <= found.keys()
    for path, (*others, (*last, _spare)) in found.items():
        assert [*others, last] == [[0, 1, 2], [3, 4, 5], [6, 7]], path


def test_experts_that_are_quantised_at_load_are_all_quantised(in_turn):
    held = in_turn("rank_pad_experts:quantised_at_load", ON_DEEPEP)
    assert held == [[0, 1, 2], [3, 4, 5], [6, 7, 7]]


def test_deepep_is_told_the_first_expert_that_a_rank_really_holds(in_turn):
    assert in_turn("rank_pad_experts:told_to_deepep", ON_DEEPEP, env=OFF)[-1] == (4, 6)
    assert in_turn("rank_pad_experts:told_to_deepep", ON_DEEPEP) == [(0, 0), (3, 3), (6, 6)]


def test_a_lora_adapter_is_sliced_at_the_ranks_own_experts(in_turn):
    case = replace(BY_ID["control-ep3-marlin"], lora=True)
    assert in_turn("rank_pad_experts:adapted", case, env=OFF)[-1] == [4, 5]
    assert in_turn("rank_pad_experts:adapted", case) == [[0, 1, 2], [3, 4, 5], [6, 7]]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"enable_eplb": True}, "EPLB|eplb"),
        ({"expert_placement_strategy": "round_robin"}, "round_robin"),
        ({"load_format": "sharded_state"}, "--load-format sharded_state"),
    ],
)
def test_what_cannot_follow_the_spares_is_refused_by_name(in_turn, flags, words):
    error = in_turn("rank_pad_experts:build_with", LAYER, flags, may_fail=True)
    assert any(word in error for word in words.split("|"))
