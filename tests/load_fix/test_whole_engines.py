"""Whole engines whose dense layers, vocabulary or heads are padded: other sizes and load paths."""

import shutil

import pytest

from moepad.shared.patching import module_exists
from moepad.shared.settings import DISABLE


@pytest.mark.parametrize(("name", "ranks"), [("gpt-oss", 4), ("minimax-m2", 6), ("gemma-4", 6)])
def test_several_ranks_share_a_kv_head(engines, name, ranks):
    six = {"num_key_value_heads": 2, "num_local_experts": 6, "num_experts_per_tok": 6}
    changes = six if name == "minimax-m2" else {}  # which wants an expert for every rank
    served = engines.serve(engines.checkpoint(name, **changes), ranks)
    assert served.is_right and "pad-heads" in served.effects


def test_with_expert_parallelism(engines):
    served = engines.serve(engines.checkpoint("glm-4.5"), 3, enable_expert_parallel=True)
    assert served.is_right and set(served.effects) == {"pad-dense", "pad-vocab", "pad-heads"}


@pytest.mark.fault("shared-expert-tp2-dp2-ep")
@pytest.mark.parametrize("disabled", ["", "pad-dense"], ids=["on", "off"])
def test_qwen3s_shared_expert_under_sequence_parallelism(engines, either_mode, disabled, tmp_path):
    """Transformers has no such expert, so the reference is stock vLLM at TP1."""
    folder = engines.checkpoint("qwen3")
    model = engines.with_shared_expert(folder, tmp_path)
    layout = {"data_parallel_size": 2, "enable_expert_parallel": True, "moe_backend": "triton"}
    at_tp1 = engines.serve(folder, 2, model, env={DISABLE: "all"}, enforce_eager=True, **layout)
    at_tp2 = engines.serve(folder, 4, model, env={DISABLE: disabled}, **layout, **either_mode)
    distance = at_tp2.distance_from(at_tp1)
    print(f"from TP1: mean {distance:.4f}")
    assert (distance < 0.04) == (not disabled)


@pytest.mark.parametrize("name", ["qwen3-next", "minimax-m2"])
def test_a_reload_restores_scrambled_weights(engines, name):
    assert engines.serve(engines.checkpoint(name), 3, then="reload").is_right


@pytest.mark.skipif(
    not module_exists("vllm.model_executor.model_loader.checkpoint_weight_patch"), reason="too old"
)
def test_a_sparse_update_reaches_every_padded_layer(engines, tmp_path):
    folder = engines.checkpoint("glm-4.5")
    served = engines.serve(folder, 3, engines.negated(folder, tmp_path), then=folder / "model")
    assert served.is_right and {"pad-dense", "pad-vocab", "pad-heads"} <= set(served.effects)


def test_saved_shards_load_again(engines, tmp_path):
    folder = engines.checkpoint("glm-4.5")
    before = engines.serve(folder, 3, then=tmp_path)
    shutil.copy(folder / "model/config.json", tmp_path)
    after = engines.serve(folder, 3, tmp_path, load_format="sharded_state")
    assert after.is_right and after.distance_from(before) < 0.01


def test_a_size_that_stock_runs_keeps_every_bit(engines):
    folder = engines.checkpoint("qwen3-next")
    stock, ours = engines.serve(folder, 2, env={DISABLE: "all"}), engines.serve(folder, 2)
    assert not ours.effects and ours.distance_from(stock) <= 0.01 * engines.real


def test_mistrals_own_format_is_permuted_by_the_checkpoints_heads(engines, tmp_path):
    folder = engines.checkpoint("mistral")
    model = engines.in_mistrals_format(folder, tmp_path)
    assert engines.serve(folder, 3, model, load_format="mistral").is_right


def test_a_dense_model_that_stock_runs_is_left_alone(engines):
    folder = engines.checkpoint("llama")
    stock, ours = engines.serve(folder, 2, env={DISABLE: "all"}), engines.serve(folder, 2)
    assert not ours.effects and ours.distance_from(stock) <= 0.01 * engines.real


@pytest.mark.parametrize("name", ["qwen3.5", "gemma-3", "glm-5.3"])
def test_images_through_a_replicated_tower_give_what_they_give_at_tp1(engines, name, tmp_path):
    folder = engines.with_images(engines.checkpoint(name), tmp_path)
    (one, _), (three, acted) = (engines.see(folder, ranks) for ranks in (1, 3))
    assert "replicate-vision" in acted
    assert abs(three - one).max() < 0.1 * abs(one[0] - one[1]).max()
