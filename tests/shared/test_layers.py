from dataclasses import replace

import pytest

from moepad.matrix.cases import BY_ID, GPT_OSS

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
