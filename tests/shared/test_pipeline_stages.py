import pytest

from moepad.shared import pipeline_stages


@pytest.mark.needs_vllm
def test_stages_start_where_vllm_starts_them():
    from vllm.distributed.utils import get_pp_indices

    for layers in (3, 61, 78):
        for stages in range(1, min(layers, 9)):
            firsts = [get_pp_indices(layers, rank, stages)[0] for rank in range(1, stages)]
            assert pipeline_stages.first_layers(layers, stages) == firsts


@pytest.mark.parametrize(
    "keys",
    [
        {"index_topk_freq": 3},
        {"index_topk_pattern": "FFSSFS"},
        {"indexer_types": ["full", "full", "shared", "shared", "full", "shared"]},
    ],
)
def test_each_way_to_say_which_layers_share(keys):
    assert pipeline_stages.sharing_layers({"index_topk": 8} | keys, 6) == {2, 3, 5}
    assert not pipeline_stages.sharing_layers(keys, 6)


def test_no_partition_is_given_where_the_indexers_are_too_few():
    assert pipeline_stages.cure(frozenset({1, 3}), 4, [1, 2, 3]).startswith("Use fewer stages")
