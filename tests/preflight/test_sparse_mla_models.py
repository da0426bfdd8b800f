"""`check` on models with a sparse indexer, at their real sizes."""

import json

import pytest

from moepad.preflight import Verdict, check

_LAYERS = ["deepseek_sparse_attention" if n % 4 == 3 else "linear_attention" for n in range(45)]
_KDA_LAYERS = [n for n, kind in enumerate(_LAYERS) if kind == "linear_attention"]
_COMMON = {"moe_intermediate_size": 2048, "n_shared_experts": 1, "num_experts_per_tok": 8,
    "first_k_dense_replace": 3, "intermediate_size": 12288, "vocab_size": 154880,
    "num_attention_heads": 64, "num_key_value_heads": 64, "kv_lora_rank": 512, "v_head_dim": 256,
    "index_topk": 2048, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # fmt: skip
_FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic",
    "weight_block_size": [128, 128]}}  # fmt: skip
GLM_5 = _COMMON | _FP8 | {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa",
    "hidden_size": 6144, "num_hidden_layers": 78, "n_routed_experts": 256, "q_lora_rank": 2048,
    "qk_nope_head_dim": 192, "qk_rope_head_dim": 64}  # fmt: skip
GLM_5_3 = _FP8 | {"architectures": ["Glm5NextForConditionalGeneration"], "model_type": "glm5_next",
    "text_config": _COMMON | {"model_type": "glm5_next_text", "hidden_size": 4096,
        "num_hidden_layers": 45, "n_routed_experts": 288, "q_lora_rank": 1536, "index_kpool": 4,
        "qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "head_dim": 0, "layer_types": _LAYERS,
        "linear_attn_config": {"num_heads": 64, "head_dim": 128, "kda_layers": _KDA_LAYERS}},
    "vision_config": {"depth": 24, "hidden_size": 1024, "num_heads": 16, "intermediate_size": 4096,
        "out_hidden_size": 4096, "projection_intermediate_size": 10240}}  # fmt: skip


def mended(config, ranks, folder):
    """By id, what the plugin does."""
    (folder / "config.json").write_text(json.dumps(config))
    flags = f"-tp {ranks} --speculative-config.method mtp"
    report = check(folder, flags, gpu="h200 1024GB", vllm="0.32.0", env={})
    assert report.verdict in (Verdict.MENDED, Verdict.CLEAN), report.summary
    return {each["id"]: each["plugin"] for each in report.to_json()["findings"]}


@pytest.mark.parametrize("config", [GLM_5, GLM_5_3], ids=["glm-5", "glm-5.3"])
@pytest.mark.parametrize(("ranks", "heads"), [(3, 32), (6, 16)])
def test_a_rank_has_as_many_mla_heads_as_at_an_even_size(config, ranks, heads, tmp_path):
    assert f"allocates {heads} MLA heads" in mended(config, ranks, tmp_path)["pad-heads"]


@pytest.mark.parametrize(("ranks", "heads"), [(3, 24), (6, 16)])
def test_kda_heads_come_in_eights_and_the_tower_is_replicated(ranks, heads, tmp_path):
    found = mended(GLM_5_3, ranks, tmp_path)
    assert f"allocates {heads} KDA heads" in found["pad-mamba-heads"]
    assert "replicate-vision" in found


@pytest.mark.parametrize("config", [GLM_5, GLM_5_3], ids=["glm-5", "glm-5.3"])
@pytest.mark.parametrize("ranks", [4, 16])
def test_heads_that_stock_runs_stay_as_they_are(config, ranks, tmp_path):
    assert not mended(config, ranks, tmp_path).keys() & {"pad-heads", "pad-mamba-heads"}


GLM_5_2 = GLM_5 | {"index_topk_freq": 4, "index_skip_topk_offset": 3}


def errors(config, line, folder):
    (folder / "config.json").write_text(json.dumps(config))
    gpu, release, *flags = line.split()
    report = check(folder, flags, gpu=f"{gpu} 1024GB", vllm=release, env={})
    return {f.id: f for f in report.findings if f.id.startswith("pipeline")}


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("h200 0.32.0 -tp 8 -pp 2", True),
        ("h200 0.32.0 -tp 8", False),
        ("h200 0.32.0 -pp 8", False),
        ("h200 0.28.0 -tp 8 -pp 2", False),
        ("h200 0.34.0 -tp 8 -pp 2", False),
        ("mi355x 0.30.0 -tp 8 -pp 2", False),
        ("mi355x 0.31.0 -tp 8 -pp 2", True),
    ],
)
def test_partial_sums_between_stages_are_mended(line, found, tmp_path):
    handled = {name: each.handled for name, each in errors(GLM_5, line, tmp_path).items()}
    assert handled == ({"pipeline-partial-sums": True} if found else {})


@pytest.mark.parametrize(("stages", "partition"), [(2, "38,40"), (4, "18,20,20,20")])
def test_a_stage_without_an_indexer_gets_a_partition_that_works(stages, partition, tmp_path):
    line = f"h200 0.32.0 -pp {stages}"
    [finding] = errors(GLM_5_2, line, tmp_path).values()
    assert not finding.handled and f"Set VLLM_PP_LAYER_PARTITION={partition}" in finding.detail
    assert not errors(GLM_5_2, f"{line} VLLM_PP_LAYER_PARTITION={partition}", tmp_path)
    assert not errors(GLM_5_2, line.replace("0.32", "0.34"), tmp_path)
