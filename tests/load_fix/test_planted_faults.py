"""The proof of a whole model must catch each silent fault that padding has caused or unlocked."""

import pytest

from moepad.shared.settings import DISABLE, GUARD


def assert_first_to_differ(found, words):
    assert found.kind == "wrong" and f"the first to differ from TP1 is {words}" in found.detail, (
        found.detail + found.log
    )


@pytest.mark.fault("ep3-bf16-cutlass")
def test_the_offset_of_uneven_ep(engines):
    model = engines.checkpoint("qwen3", num_experts=8, num_experts_per_tok=2) / "model"
    flags = "-tp 3 -ep --moe-backend flashinfer_cutlass"
    flags += """ --kernel-config '{"enable_flashinfer_autotune": false}'"""
    found = engines.prove(model, flags, {DISABLE: "pad-experts", GUARD: "off"})
    assert_first_to_differ(found, "the output of model.layers.1.mlp")


def test_one_channel_that_loses_its_routed_output_in_a_long_prefill(engines):
    found = engines.prove(engines.checkpoint("glm-4.5") / "model", planted="lost_channels")
    assert_first_to_differ(found, "the output of model.layers.1.mlp")
    assert found.detail.endswith("in channel 255 of a prefill")


@pytest.mark.parametrize("planted", ["", "unwidened_kv_scales"], ids=["widened", "unwidened"])
def test_kv_scales_of_other_heads(engines, planted, tmp_path):
    """Seven KV heads on three ranks: the last holds two, and would get the seventh's for both."""
    sizes = {"num_attention_heads": 7, "num_key_value_heads": 7, "num_hidden_layers": 1}
    model = engines.with_kv_scales(engines.checkpoint("qwen3-dense", **sizes), tmp_path)
    found = engines.prove(model, planted=f"fp8_cache {planted}")
    if planted:
        assert_first_to_differ(found, "the output of model.layers.0.self_attn")
    else:
        assert found.kind == "ok", found.detail + found.log


def test_llama_4_merely_listed(engines):
    """With this head size the padded number of heads divides the rows too, so nothing crashes."""
    model = engines.checkpoint("llama-4-text", head_dim=96) / "model"
    found = engines.prove(model, planted="llama_4_merely_listed")
    assert_first_to_differ(found, "the output of model.layers.0.self_attn")
