"""The rest of a real command line, in whole engines with padded heads."""

import pytest

from moepad.shared.pipeline_stages import PARTITION
from moepad.shared.settings import DISABLE


def test_pipeline_parallelism(engines):
    folder = engines.checkpoint("glm-4.5", first_k_dense_replace=0)
    served = engines.serve(folder, 6, pipeline_parallel_size=2)
    assert served.is_right and "pad-heads" in served.effects


@pytest.mark.fault("stages-tp2-pp2")
def test_a_stage_that_starts_without_an_indexer_is_refused(engines):
    """The small GLM-5's second layer attends to what the first selected. One release mended both
    this and the fault of that case."""
    folder, env = engines.checkpoint("glm-5", first_k_dense_replace=0), {PARTITION: "1,2"}
    with pytest.raises(RuntimeError, match=f"pipeline-shared-topk.*Set {PARTITION}=2,1"):
        engines.stages_beside_one_rank(folder, 1, env)


@pytest.mark.parametrize("name", ["qwen3-next", "nemotron-h"])
def test_a_cached_prefix_with_its_state_gives_what_tp1_computes(triton_engines, name):
    long = {"max_position_embeddings": 2048}
    model = triton_engines.checkpoint(name, **long) / "model"
    (_, expected), _ = triton_engines.use("twice", model, 1, enable_prefix_caching=False)
    _, (cached, got) = triton_engines.use("twice", model, 3)
    assert cached > 0 and got == pytest.approx(expected, abs=0.3 if triton_engines.real else 1e-3)


def test_structured_output_on_a_padded_vocabulary(engines, tmp_path):
    model = engines.with_tokenizer(engines.checkpoint("qwen3"), tmp_path)
    one, three = (engines.use("choose", model, ranks) for ranks in (1, 3))
    assert set(three[:3]) <= set(range(994, 1000)) and (engines.real or three == one)


def test_nixl_tells_the_same_count_of_heads_in_another_order(engines):
    """As in Qwen3-235B, four KV heads become six at TP3 and at TP6."""
    model = engines.checkpoint("qwen3", num_key_value_heads=4) / "model"
    three, again, six, two = engines.nixl_hashes(model, 3, 3, 6, 2)
    assert three == again and three[0] == six[0] and len({three[1], six[1], two[1]}) == 3
    assert [two] == engines.nixl_hashes(model, 2, env={DISABLE: "all"})


def test_nixl_takes_mlas_cache_from_an_engine_of_any_size(engines):
    counts, hashes = zip(
        *engines.nixl_hashes(engines.checkpoint("deepseek-v3") / "model", 1, 3, 6), strict=True
    )
    assert counts[0] != counts[1] and len(set(hashes)) == 1


def test_a_connector_that_maps_heads_by_arithmetic_is_refused_by_name(engines):
    transfer = {"kv_connector": "MooncakeConnector", "kv_role": "kv_producer"}
    with pytest.raises(RuntimeError, match="does not work with MooncakeConnector"):
        engines.serve(engines.checkpoint("qwen3"), 3, kv_transfer_config=transfer)
