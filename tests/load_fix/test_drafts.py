"""A draft beside padded heads. A wrong draft would only lower acceptance, and leave the output as
it is. So these compare the draft's own logprobs with TP1's."""

import json
import shutil

import pytest
from drafted_models import BLOCKWISE, EAGLE, IN_THE_CHECKPOINT, MTP
from small_models import MODELS

from moepad.shared.architectures import DRAFTS, PADDED


def same_draft(engines, model, speculative, at_tp3=None, **settings):
    """At TP3 as at TP1. In BF16 the two may choose other tokens, so one step is compared."""
    try:
        one = engines.draft(model, 1, speculative, enforce_eager=True)
    except RuntimeError as error:
        pytest.skip(f"this vLLM does not run it on one rank here: {str(error).splitlines()[0]}")
    three = engines.draft(at_tp3 or model, 3, speculative, enforce_eager=True, **settings)
    assert not one.acted and "pad-heads" in three.acted
    if engines.real:
        assert three.distance_from(one, steps=1) < 0.3
    else:
        assert three.distance_from(one) < 1e-3
        assert (three.tokens, three.acceptance) == (one.tokens, one.acceptance)
    return three


def proved(engines, model, speculative):
    speculative = json.dumps(speculative | {"num_speculative_tokens": 2})
    found = engines.passed(model, f"-tp 3 --speculative-config '{speculative}'")
    assert "and its draft" in found.detail and "pad-heads" in found.effects
    return found


def test_every_draft_on_the_list_is_one_of_these_by_its_class(triton_engines):
    classes = triton_engines.classes_of_drafts()
    tested = {classes.get(name) for name in (*MTP, *IN_THE_CHECKPOINT, *EAGLE, *BLOCKWISE)}
    assert {classes.get(name) for name in DRAFTS} == tested


@pytest.mark.parametrize("name", MTP.values())
def test_mtp(triton_engines, name, tmp_path):
    model = triton_engines.with_mtp(triton_engines.checkpoint(name), tmp_path / "model")
    if name == "nemotron-h" and triton_engines.real:  # one of its draft's layers ignores --dtype
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    own = {"model": str(model / "assistant")} if name == "gemma-4" else {}
    found = proved(triton_engines, model, {"method": "mtp", **own})
    assert "pad-vocab" in found.effects
    assert ("pad-mamba-heads" in found.effects) == bool(PADDED[MODELS[name][0]].state)


@pytest.mark.parametrize(("method", "name"), IN_THE_CHECKPOINT.values())
def test_deepseek_v4(triton_engines, method, name):
    proved(triton_engines, triton_engines.checkpoint(name) / "model", {"method": method})


@pytest.mark.parametrize(("method", "target", "layer"), EAGLE.values())
def test_eagle(triton_engines, method, target, layer, tmp_path):
    draft = triton_engines.eagle(triton_engines.checkpoint(layer), tmp_path / "draft", method)
    model = triton_engines.checkpoint(target, num_hidden_layers=3) / "model"
    proved(triton_engines, model, {"method": method, "model": str(draft)})


@pytest.mark.parametrize(("method", "target", "layers"), BLOCKWISE.values())
def test_a_draft_of_whole_blocks(triton_engines, method, target, layers, tmp_path):
    draft = triton_engines.blockwise(triton_engines.checkpoint(layers), tmp_path / "draft", method)
    model = triton_engines.checkpoint(target, num_hidden_layers=4) / "model"
    # Beside a target with MLA the draft would take FlashAttention, which may not be installed.
    own = {"attention_backend": "TRITON_ATTN"} if triton_engines.real else {}
    proved(triton_engines, model, {"method": method, "model": str(draft), **own})


def test_a_model_as_its_own_draft_is_always_accepted(triton_engines):
    model = triton_engines.checkpoint("qwen3-dense") / "model"
    three = same_draft(triton_engines, model, {"method": "draft_model", "model": str(model)})
    assert three.acceptance > 0.9


def test_mtp_that_is_usually_right_is_usually_accepted(triton_engines, tmp_path):
    folder = triton_engines.checkpoint("glm-4.5", num_hidden_layers=1, first_k_dense_replace=0)
    model = triton_engines.with_mtp(folder, tmp_path / "model")
    # For a backend of the draft's own, vLLM copies its config and checks it again, against TP1.
    speculative = {"method": "mtp", "draft_tensor_parallel_size": 1, "moe_backend": "triton"}
    assert same_draft(triton_engines, model, speculative).acceptance > 0.5


def test_new_weights_reach_a_drafts_padded_layers(triton_engines, tmp_path):
    model = triton_engines.with_mtp(triton_engines.checkpoint("glm-4.5"), tmp_path / "model")
    same_draft(triton_engines, model, {"method": "mtp"}, reload=True)


def test_a_draft_that_tp_cannot_cut_beside_a_target_that_it_can(triton_engines, tmp_path):
    fits = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 384}
    draft = triton_engines.checkpoint("llama", hidden_size=384) / "model"
    target = triton_engines.checkpoint("qwen3-dense", **fits) / "model"
    same_draft(triton_engines, target, {"method": "draft_model", "model": str(draft)})


@pytest.mark.parametrize(
    ("method", "architecture", "words"),
    [
        ("draft_model", "Phi3ForCausalLM", "a draft of the architecture Phi3ForCausalLM"),
        ("dflash", "DFlash2DraftModel", "a draft of the architecture DFlash2DraftModel"),
    ],
)
def test_other_drafts_are_refused_by_name(engines, method, architecture, words, tmp_path):
    model = engines.checkpoint("llama") / "model"
    config = json.loads((model / "config.json").read_text()) | {"architectures": [architecture]}
    fits = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 384}
    (tmp_path / "config.json").write_text(json.dumps(config | fits))
    with pytest.raises(RuntimeError, match=words):
        engines.draft(model, 3, {"method": method, "model": str(tmp_path)})


def test_saved_shards_of_the_target_beside_the_checkpoints_draft(triton_engines, tmp_path):
    folder, shards = triton_engines.checkpoint("glm-4.5"), tmp_path / "shards"
    model = triton_engines.with_mtp(folder, tmp_path / "model")
    shards.mkdir()
    triton_engines.serve(folder, 3, model, then=shards)
    shutil.copy(model / "config.json", shards)
    with pytest.raises(RuntimeError, match="a draft that has no draft_load_config"):
        triton_engines.draft(shards, 3, {"method": "mtp"}, load_format="sharded_state")
    own = {"method": "mtp", "model": str(model), "draft_load_config": {"load_format": "auto"}}
    same_draft(triton_engines, model, own, at_tp3=shards, load_format="sharded_state")
