"""A LoRA adapter on padded heads, dense layers, the vocabulary and the experts at once."""

import pytest

from moepad.preflight.releases import resolve_release
from moepad.shared.settings import DISABLE

LORA = {"enable_lora": True, "max_lora_rank": 8}
LINEAR = r"(?<!kv_b)_proj(_with_mqa|_qkvz?|_z|_ba|_a|_b)?"
"""Without MLA's `kv_b_proj`, which has its own tests."""
RELEASE = resolve_release(None).minor
WITH_VOCAB = f"{LINEAR}|embed_tokens|lm_head"


def adapted(engines, name, modules, ranks, target, **more):
    """It is right if it matches Transformers on the merged checkpoint."""
    folder = engines.checkpoint(name)
    merged = engines.with_adapter(folder, target, modules)
    return engines.serve(merged, ranks, folder / "model", merged / "adapter", **LORA, **more)


def assert_same_logprobs(engines, served, merged):
    """In BF16 the two may choose other tokens, so there only the first is compared."""
    count, limit = (1, 0.3) if engines.real else (None, 1e-3)
    for ours, theirs in zip(served.logprobs, merged.logprobs, strict=True):
        assert ours[:count] == pytest.approx(theirs[-len(ours) :][:count], abs=limit)


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("qwen3", WITH_VOCAB),
        ("llama", WITH_VOCAB),
        ("nemotron-h", WITH_VOCAB),
        ("qwen3.5-dense", WITH_VOCAB),  # whose `in_proj_qkv` packs three matrices
        ("qwen3-next", LINEAR),
        ("deepseek-v3", LINEAR),
        ("gemma-4-dense", LINEAR),  # whose global layers take V from `k_proj`
    ],
    ids=lambda each: {LINEAR: "linear", WITH_VOCAB: "with vocabulary"}.get(each),
)
def test_tp3_matches_the_merged_checkpoint_at_tp1(engines, name, modules, tmp_path):
    three, merged = adapted(engines, name, modules, 3, tmp_path), engines.serve(tmp_path, 1)
    assert three.is_right and {"pad-heads", "pad-dense", "pad-vocab"} <= three.effects.keys()
    assert_same_logprobs(engines, three, merged)


@pytest.mark.fault("one-matrix-lora-tp2")
@pytest.mark.parametrize("disabled", ["", "lora-slice"], ids=["on", "off"])
def test_qwen3_next_at_a_size_that_needs_no_padding(engines, disabled, tmp_path):
    served = adapted(engines, "qwen3-next", LINEAR, 2, tmp_path, env={DISABLE: disabled})
    assert served.is_right == (not disabled)
    assert (served.guard["verdict"] == "broken") == bool(disabled)


@pytest.mark.skipif(RELEASE > 33, reason="vLLM has its own fix")
def test_without_the_fix_gemma_4s_values_miss_the_adapter_of_k_proj(engines, tmp_path):
    if engines.real:
        pytest.skip("the error is within BF16's noise")
    served = adapted(engines, "gemma-4-dense", "k_proj", 1, tmp_path, env={DISABLE: "lora-slice"})
    assert not served.is_right and served.guard["verdict"] == "broken"


def test_an_adapter_of_kv_b_proj_is_refused_by_name(engines, tmp_path):
    with pytest.raises(RuntimeError, match=r"'adapter' changes model.layers.0.self_attn.kv_b_proj"):
        adapted(engines, "deepseek-v3", "kv_b_proj", 1, tmp_path)


def test_without_the_fix_an_adapter_of_kv_b_proj_is_served_wrongly(engines, tmp_path):
    served = adapted(engines, "deepseek-v3", "kv_b_proj", 1, tmp_path, env={DISABLE: "lora-slice"})
    assert not served.is_right and served.guard["verdict"] == "broken"


def test_an_operator_may_leave_kv_b_proj_out(engines, tmp_path):
    folder = engines.checkpoint("deepseek-v3")
    adapter = engines.with_adapter(folder, tmp_path, "kv_b_proj") / "adapter"
    assert engines.serve(folder, 1, then=adapter, lora_target_modules=["o_proj"], **LORA).is_right


def test_an_adapter_for_another_model_is_refused_by_name(engines, tmp_path):
    """It has the twelve heads that vLLM is told of, and would load with no error."""
    other = engines.checkpoint("qwen3-dense", num_attention_heads=12, num_key_value_heads=6)
    adapter = engines.with_adapter(other, tmp_path, "o_proj") / "adapter"
    with pytest.raises(RuntimeError, match=r"does not fit model.layers.\d.self_attn.o_proj"):
        engines.serve(engines.checkpoint("qwen3-dense"), 3, then=adapter, **LORA)
