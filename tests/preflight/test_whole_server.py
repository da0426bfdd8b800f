"""`check` on the layers around the experts, on what fits, and on what it says it left out."""

import json

import pytest

from moepad.preflight import check
from moepad.preflight.findings.fit import DOES_NOT_FIT

GLM_46 = {
    "hidden_size": 5120,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 160,
    "first_k_dense_replace": 3,
    "num_hidden_layers": 92,
}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}


@pytest.fixture
def judged(model):
    def judge(spec, flags="", gpu="b200 9999GB", gpus=None, **changes):
        return check(model(spec, **changes), flags, gpu=gpu, vllm="0.35.0", gpus=gpus, env={})

    return judge


@pytest.fixture
def glm(model):
    """The language model of the fixture, as GLM-4.5 to 4.7 have it."""

    def write(format, **changes):
        path = model(f"glm-4.5v {format}", **changes) / "config.json"
        config = json.loads(path.read_text())
        own = {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe"}
        own["quantization_config"] = config["quantization_config"]
        path.write_text(json.dumps(config["text_config"] | own))
        return path

    return write


def errors(report):
    return {f.id: f.handled for f in report.findings if f.severity == "error"}


@pytest.mark.parametrize(
    ("spec", "flags", "fix", "words"),
    [
        ("qwen3-235b bf16", "-tp 3", "pad-heads", "64 attention heads do not divide among 3"),
        ("qwen3-235b bf16", "-tp 6", "pad-vocab", "vocabulary to 151936"),
        ("gpt-oss-120b", "-tp 16", "pad-heads", "8 key-value heads do not fit 16"),
        ("deepseek-v3", "-tp 32", "pad-dense", "dense MLP's 18432 columns"),
        ("deepseek-v3", "-tp 3 -ep", "pad-dense", "shared expert's 2048 columns"),
        ("nemotron-3-nano", "-tp 16", "pad-mamba-heads", "8 groups of Mamba heads"),
        ("glm-4.5v", "-tp 8", "replicate-vision", "vision tower's 12 heads"),
    ],
)
def test_each_part_is_named_and_mended_only_by_its_own_fix(judged, spec, flags, fix, words):
    report = judged(spec, flags)
    assert report.verdict.value == "mended"
    assert any(f.id == fix and words in f.detail for f in report.findings)
    off = errors(judged(spec, f"VLLM_MOEPAD_DISABLE={fix} {flags}"))
    assert [name for name in off if not off[name]] == [fix]


def draft(**settings):
    return f"--speculative-config '{json.dumps(settings)}'"


def transfer(connector, **extra):
    settings = {"kv_connector": connector, "kv_connector_extra_config": extra}
    return f"--kv-transfer-config '{json.dumps(settings)}'"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--enable-lora", None),
        ("--enable-lora --fully-sharded-loras", "--fully-sharded-loras"),
        ("--load-format tensorizer", "--load-format tensorizer"),
        (draft(method="mtp"), None),
        (draft(method="qwen3_next_mtp"), None),
        (draft(method="ngram"), None),
        (draft(method="eagle3", model="a/b"), None),
        (draft(method="medusa", model="a/b"), "medusa"),
        (draft(method="mtp", draft_load_config={"load_format": "tensorizer"}), "tensorizer"),
        (f"--load-format sharded_state {draft(method='mtp')}", "draft_load_config"),
        ("--kv-offloading-size 8", None),
        ("--kv-offloading-size 8 --kv-offloading-backend lmcache", "lmcache"),
        (transfer("NixlConnector"), None),
        (transfer("NixlConnector", enforce_handshake_compat=False), "enforce_handshake_compat"),
        (transfer("OffloadingConnector", cpu_bytes_to_use=8), None),
        (transfer("OffloadingConnector", canonical_layout=True), "canonical_layout"),
        (transfer("MooncakeConnector"), "MooncakeConnector"),
        ("--decode-context-parallel-size 3", "--decode-context-parallel-size"),
    ],
)
def test_a_feature_follows_padded_heads_or_is_named(judged, flags, named):
    [heads] = (f for f in judged("qwen3-235b", f"-tp 3 {flags}").findings if f.id == "pad-heads")
    assert (not heads.handled and named in heads.plugin) if named else heads.handled


def test_mlas_cache_goes_through_any_connector(judged):
    assert errors(judged("deepseek-v3", f"-tp 3 {transfer('MooncakeConnector')}"))["pad-heads"]


def test_qwen3_nexts_adapters_need_the_plugin_under_tp(judged):
    gates = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}

    def fixes(flags):
        report = judged("qwen3-235b bf16", flags, architectures=["Qwen3NextForCausalLM"], **gates)
        return {finding.id for finding in report.findings}

    assert "lora-slice" in fixes("-tp 2 --enable-lora") - fixes("-tp 2") - fixes("--enable-lora")


def test_heads_of_another_architecture_are_an_error_with_the_sizes_that_work(judged):
    report = judged("qwen3-235b", "-tp 3", architectures=["UnlistedMoeForCausalLM"])
    assert report.exit_code == 1 and "TP 1, 2, 4, 8, 16, 32, 64 fit" in report.findings[0].plugin
    assert report.alternatives and all(each.d.layout.tp == 1 for each in report.alternatives)


def test_the_price_stands_beside_the_nearest_unpadded_layout(judged):
    padded, unpadded = judged("qwen3-235b", "-tp 3").price
    assert unpadded.layout.tp == 2 and padded.weights_gib < 0.7 * unpadded.weights_gib
    assert padded.kv_kib == unpadded.kv_kib == 94 * 2 * 2 * 128 * 2 / 1024
    assert judged("qwen3-235b", "-tp 4").price is None


@pytest.mark.parametrize("ranks", [3, 6])
@pytest.mark.parametrize("format", ["bf16", "fp8-block", "awq-int4"])
def test_no_gpu_holds_5_percent_above_an_even_share(model, glm, format, ranks):
    for write in (lambda: model(f"qwen3-235b {format}"), lambda: glm(format, **GLM_46)):
        whole, own = (
            check(write(), f"-tp {tp}", gpu="h200", vllm="0.35.0", env={}).weights_gib
            for tp in (1, ranks)
        )
        assert 1 <= own * ranks / whole <= 1.05


@pytest.mark.parametrize(
    ("gpu", "flags", "severity"),
    [
        ("l4", "", "error"),
        ("h100", "-tp 2", "error"),
        ("h100", "-tp 4", None),
        ("h100", "-tp 4 --gpu-memory-utilization 0.5", "error"),
        ("h100", "-tp 2 --cpu-offload-gb 60", None),
        ("h200", "-tp 2", None),
        ("a100", "-tp 2", "error"),
        ("a100", "-tp 4", "warning"),
        ("a100", "-tp 8", None),
        ("a100 61GB", "-tp 4", "warning"),
        ("a100 59GB", "-tp 4", "error"),
        ("h100", "-tp 2 --cpu-offload-gb 10", "error"),
        ("h100", "-tp 2 --offload-group-size 2", "warning"),
        ("NVIDIA A100-SXM4-40GB", "-tp 4", "error"),
        ("NVIDIA B200, 183359 MiB", "", "error"),
        ("sm90", "", "error"),
    ],
)
def test_weights_that_do_not_fit(judged, gpu, flags, severity):
    report = judged("qwen3-235b", flags, gpu)
    assert [f.severity for f in report.findings if f.id == DOES_NOT_FIT] == [severity] * bool(
        severity
    )
    assert report.exit_code == {"error": 1, "warning": 3, None: 0}[severity]


def test_gpus_tries_pipelines_drops_what_cannot_fit_and_names_the_simplest(model, run):
    args = (model("deepseek-v3"), "--gpu h200 --vllm 0.35.0 --gpus 8")
    data = json.loads(run(*args, "--json")[1])
    assert {each["layout"]["pp"] for each in data["layouts"]} == {1, 2, 4, 8}
    best = [each["flags"] for each in data["layouts"] if each["place"] == 1]
    out = run(*args)[1]
    assert len(best) <= 2 and all(flags in out for flags in best)
    assert "PP8" not in out and "PP8" in run(*args, "--verbose")[1]
    tight = json.loads(run(*args, "--gpu-memory-utilization", "0.6", "--json")[1])
    assert 0 < len(tight["layouts"]) < len(data["layouts"])
    assert all("GiB of weights" in each["reason"] for each in tight["impossible_layouts"])


def test_where_no_layout_fits_the_nearest_says_by_how_much(judged):
    report = judged("kimi-k3", gpu="l4", gpus=8)
    assert (report.exit_code, report.ranking) == (1, ()) and DOES_NOT_FIT in errors(report)


@pytest.mark.parametrize(
    ("spec", "flags", "changes", "part"),
    [
        ("step-3.5", "-tp 4", {"architectures": ["Step5ForCausalLM"]}, "weight loader of Step5"),
        ("qwen3-235b", "-tp 4", {"vocab_size": None}, "the vocabulary"),
        ("gemma-4", "-tp 2", {"hidden_size_per_layer_input": 256}, "the embeddings and gates"),
    ],
)
def test_a_part_without_rules_is_named_and_exits_3(model, run, spec, flags, changes, part):
    args = (model(spec, **changes), f"--gpu b200 --vllm 0.35.0 {flags}")
    code, out, _ = run(*args)
    assert code == 3 and part in " ".join(out.partition("\n\n")[0].split())
    assert "VLLM_MOEPAD_DRY_RUN=1" in out


def test_nothing_is_left_out_where_tp_cuts_nothing(judged):
    assert judged("step-3.5", "-dp 4 -ep").left_out == judged("qwen3-235b", "-tp 4").left_out == ()


def test_auto_round_is_read(judged):
    plain = {"extra_config": {"mlp.down_proj": {"bits": 16}}}
    assert errors(judged("gemma-4", quantization_config=AUTO_ROUND | plain)) == {
        "align-shards": True
    }
    assert errors(judged("gemma-4", quantization_config=AUTO_ROUND))["pad-dense"] is False
    other = AUTO_ROUND | {"data_type": "mx_fp"}
    assert judged("gemma-4", quantization_config=other).exit_code == 3


def test_int8_per_channel_is_not_modelled(judged):
    assert judged("qwen3-235b bf16", "-tp 8 -q int8_per_channel").exit_code == 3
