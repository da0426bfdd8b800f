from dataclasses import replace

import pytest

from moepad.matrix import runner
from moepad.matrix.cases import BY_ID
from moepad.shared.settings import DISABLE

pytestmark = pytest.mark.fault("split-352-tp2")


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
    case = BY_ID["split-nvfp4-1856-tp8"]  # which runs without align-shards
    error = in_ranks("rank_loading:build_only", case, "auto", may_fail=True)[0].error
    for words in (
        "1856",
        "8 ranks are 232 each",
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
