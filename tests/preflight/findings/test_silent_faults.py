"""`check` and `explain` on uneven expert parallelism, and on faults in a model's own code."""

import io

import pytest

from moepad.preflight import Verdict, check
from moepad.preflight.explain import explain

AITER = "VLLM_ROCM_USE_AITER=1"
DEEPEP = "--moe-backend triton --all2all-backend deepep_high_throughput"
EAGER, OFF = "-tp 2 -dp 4 -ep --enforce-eager", "VLLM_MOEPAD_DISABLE=pad-experts"
UNTRIED = {"architectures": ["Ernie4_5_MoeForCausalLM"], "model_type": "ernie4_5_moe"}


@pytest.fixture
def judged(model):
    def judge(spec, line, gpus=None, **changes):
        gpu, release, *flags = line.split()
        folder = model(spec, **changes)
        return check(folder, flags, gpu=f"{gpu} 9999GB", vllm=release, gpus=gpus, env={})

    return judge


def errors(report):
    return {f.id: f.handled for f in report.findings if f.severity == "error"}


@pytest.mark.parametrize(
    ("spec", "line", "finding", "handled"),
    [
        ("qwen3-235b", "h200 0.32.0 -dp 3 -ep", "pad-experts", True),
        ("qwen3-235b", "h200 0.32.0 -tp 3 -ep", "pad-experts", True),
        ("qwen3-235b", "h200 0.32.0 -dp 4 -ep", "pad-experts", None),
        ("qwen3-235b", "h200 0.32.0 -dp 3 -ep --moe-backend triton", "pad-experts", None),
        ("qwen3-235b", "h200 0.32.0 -dp 3 -ep --load-format sharded_state", "pad-experts", False),
        ("qwen3-235b", f"h200 0.32.0 -dp 3 -ep {OFF}", "pad-experts", False),
        ("qwen3-235b", f"h200 0.32.0 -dp 3 -ep {DEEPEP}", "pad-experts", True),
        ("qwen3-235b", f"mi355x 0.32.0 -dp 3 -ep {AITER}", "pad-experts", None),
        ("gpt-oss-120b", "h100 0.35.0 -dp 3 -ep", "pad-experts", True),
        ("kimi-k3", "b200 0.32.0 -tp 12", "latent-moe-tail", True),
        ("kimi-k3", "b200 0.32.0 -tp 4 -dp 2", "latent-moe-tail", True),
        ("kimi-k3", "b200 0.32.0 -tp 8", "latent-moe-tail", None),
        ("kimi-k3", "b200 0.32.0 -tp 12 -ep", "latent-moe-tail", None),
        ("qwen3-235b", f"mi355x 0.32.0 -tp 3 {AITER}", "aiter-all-reduce", True),
        ("qwen3-235b", f"mi355x 0.32.0 -tp 6 {AITER}", "aiter-all-reduce", None),
        ("deepseek-v3", f"h200 0.35.0 {EAGER}", "sequence-parallel-row", True),
        ("deepseek-v3", "h200 0.35.0 -tp 2 -dp 4 -ep", "sequence-parallel-row", None),
        ("deepseek-v3", f"h200 0.24.0 {EAGER}", "sequence-parallel-row", None),
        ("gpt-oss-120b bf16", "h100 0.35.0 -q fp8_per_tensor", "gpt-oss-reload", True),
    ],
)
def test_an_error_is_found_and_mended_only_where_it_is(judged, spec, line, finding, handled):
    assert errors(judged(spec, line)).get(finding) is handled


def test_qwen3s_shared_expert_is_an_error_only_under_sequence_parallelism(judged):
    def found(layout):
        line = f"h100 0.35.0 {layout}"
        return errors(judged("qwen3-235b bf16", line, shared_expert_intermediate_size=1024))

    assert found("-tp 2 -dp 2 -ep") == {"pad-dense": True} and not found("-tp 4 -ep")


@pytest.mark.parametrize(("release", "verdict"), [("0.30.0", "mended"), ("0.31.0", "clean")])
def test_glm_5_next_cuts_its_dense_mlp_in_one_release(judged, release, verdict):
    glm = {"architectures": ["Glm5NextForCausalLM"], "model_type": "glm5_next_text"}
    report = judged("deepseek-v3", f"b200 {release} -tp 2 -dp 2 -ep", **glm)
    assert report.result.verdict.value == verdict
    assert not errors(judged("deepseek-v3", f"b200 {release} -tp 4 -ep", **glm))


def test_a_number_of_experts_that_the_router_lacks_gets_no_layout(judged):
    report = judged("deepseek-v4", "h200 0.35.0 -tp 8", n_routed_experts=160)
    assert errors(report) == {"router-expert-count": False}
    assert not report.to_json()["alternatives"]


def test_a_layout_is_suggested_only_if_stock_vllm_runs_it_right(judged):
    for each in judged("qwen3-235b", "h200 0.32.0 -tp 3").to_json()["alternatives"]:
        assert judged("qwen3-235b", f"h200 0.32.0 {each['flags']}").verdict is Verdict.CLEAN
    ranked = judged("qwen3-235b", "h200 0.32.0", gpus=3).to_json()["layouts"]
    with_ep = [each for each in ranked if "expert-parallel" in each["flags"]]
    assert with_ep and all(each["verdict"] != "clean" for each in with_ep)


def test_no_fix_is_promised_to_an_untried_architecture(judged):
    heads = {"num_attention_heads": 48, "num_key_value_heads": 6} | UNTRIED
    report = judged("qwen3-235b bf16", "h200 0.32.0 -tp 3", **heads)
    assert report.verdict is Verdict.BROKEN and errors(report)["pad-vocab"] is False
    report = judged("qwen3-235b bf16", "h200 0.32.0 -tp 3", hidden_size=3072, **heads)
    assert report.exit_code == 3


def test_quantising_in_blocks_at_load_needs_no_padded_heads(judged):
    glm = {"architectures": ["Glm4MoeLiteForCausalLM"], "model_type": "glm4_moe_lite"}
    glm |= {"num_attention_heads": 20, "num_key_value_heads": 20, "qk_nope_head_dim": 192}
    line = "h200 0.32.0 -tp 4 -q fp8_per_block"
    assert "pad-heads" not in errors(judged("deepseek-v3 bf16", line, v_head_dim=256, **glm))


def test_explain_finds_the_silent_fault_in_a_log_without_an_error(model):
    folder = model("qwen3-235b")
    flags = {"model": str(folder), "data_parallel_size": 3, "enable_expert_parallel": True}
    log = (
        f"(APIServer pid=1) INFO 01-01 00:00:00 [utils.py:1] non-default args: {flags}\n"
        "(EngineCore pid=2) INFO [core.py:1] Initializing a V1 LLM engine (v0.32.0)\n"
    )
    found = explain(io.BytesIO(log.encode()), gpu="h200").found
    assert [each.finding.id for each in found] == ["pad-experts"]
