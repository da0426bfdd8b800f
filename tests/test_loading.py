"""What the matrix's cases leave unsaid about the three sharding and padding fixes."""

from dataclasses import replace

import pytest

from moepad.matrix import runner
from moepad.matrix.cases import BY_ID, GPT_OSS
from moepad.shared.settings import DISABLE

pytestmark = pytest.mark.usefixtures("needs_both_bugs")
GPT_OSS_TP4 = replace(BY_ID["gpt-oss-aiter-tp8"], experts=replace(GPT_OSS, hidden=448), tp=4)


@pytest.mark.parametrize(
    ("case", "live"),
    [(GPT_OSS_TP4, [736, 736, 736, 672]), (BY_ID["split-704-tp4-aiter"], [192, 192, 160, 160])],
    ids=["gpt-oss", "resharded"],
)
def test_the_padding_model_matches_what_vllm_loads(in_ranks, case, live):
    sizes = [result.value for result in in_ranks("rank_loading:loaded_columns", case)]
    assert all(model == loaded for model, loaded in sizes)
    assert [model[0] for model, _ in sizes] == live


def test_an_unquantised_gpt_oss_is_sharded_evenly(in_ranks):
    case = replace(GPT_OSS_TP4, vendor="nvidia", backend="triton")
    results = in_ranks("rank_loading:unquantised_gpt_oss_columns", case)
    assert [result.value.start for result in results] == [0, 720, 1440, 2160]


def test_biases_follow_the_groups(in_ranks):
    first, second = in_ranks("rank_loading:split_biases", "split-352-tp2")
    assert first.value == [list(range(1, 193))] * 2
    assert second.value == [list(range(193, 353))] * 2


def test_resharded_layers_reload(in_ranks):
    assert all(r.value["same"] for r in in_ranks("rank_loading:load_twice", "split-352-tp2"))


def test_adapters_follow_the_groups_even_without_lora_slice(cpu_host):
    result = runner.run_case(cpu_host, BY_ID["split-352-tp2-lora"], env={DISABLE: "lora-slice"})
    assert result.verdict == "mended"


def test_a_refusal_names_the_sizes_and_the_layouts_that_work(in_ranks):
    case = BY_ID["split-nvfp4-1856-tp8"]
    error = in_ranks("rank_loading:build_only", case, "auto", may_fail=True)[0].error
    for words in (
        "1856",
        "8 shards of 232",
        "groups of 16",
        "--enable-expert-parallel",
        "1, 2, 4,",
    ):
        assert words in error
    for works in (replace(case, tp=4), replace(case, ep=True, tp=2)):
        in_ranks("rank_loading:build_only", works, "auto")


def test_a_dummy_load_of_such_a_layout_only_warns(in_ranks):
    case = BY_ID["split-nvfp4-1856-tp8"]
    case = replace(case, tp=2, experts=replace(case.experts, intermediate=464))
    assert "no whole number" in in_ranks("rank_loading:build_only", case, "dummy")[0].log


@pytest.mark.parametrize("name", ["nvfp4-176-to-192", "fp8-232-to-240"])
def test_gate_up_padding_restores_upstreams_bytes(in_ranks, name):
    """0.32.0 has upstream's fix, so its fault is put back. `make sweep` runs the real releases."""
    upstream = in_ranks("moepad.matrix.rank:observe", name, env=runner.STOCK)[
        0
    ].value.weights_digest
    program = "rank_loading:padded_at_the_end"
    assert in_ranks(program, name)[0].value == (upstream, True)
    assert in_ranks(program, name, env={DISABLE: "gate-up-padding"})[0].value[0] != upstream
