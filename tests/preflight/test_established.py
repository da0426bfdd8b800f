"""`check` exits 0 only for what it has established."""

import json

import pytest

from moepad.preflight import releases

AITER = "--gpu mi355x --vllm 0.32.0 -tp 8 VLLM_ROCM_USE_AITER=1"
EAGLE = '--speculative-config {"method":"eagle3","model":"a/b"}'


@pytest.mark.parametrize(
    ("spec", "flags", "code", "words"),
    [
        ("gpt-oss-120b", AITER, 0, "needs the plugin"),
        ("gpt-oss-120b", f"{AITER} VLLM_MOEPAD_DISABLE=aiter-intermediate-pad", 1, "broken"),
        ("gpt-oss-120b", f"{AITER} VLLM_PLUGINS=moepad_load", 1, "broken"),
        ("gpt-oss-120b", "--gpu b200 --vllm 0.32.0 VLLM_MOEPAD_DISABLE=reload-padding", 0, "heed"),
        ("deepseek-v3", "--gpu a100 --vllm 0.32.0", 1, "weights-do-not-fit"),
        ("gpt-oss-120b", "--gpu h100 --vllm 0.40.0", 3, "not a known release"),
        ("gpt-oss-120b", "--gpu h100 --vllm 0.10.0", 3, "not a known release"),
        ("gpt-oss-120b", "--gpu h100 --vllm 0.32.0 --frobnicate", 3, "no known vLLM has"),
        ("gpt-oss-120b", f"--gpu h100 --vllm 0.32.0 {EAGLE}", 3, "a model of its own"),
        ("dense", "-tp 2", 0, "no MoE layers"),
        ("dense", "-tp 3", 0, "mends them all"),
        ("dense", "-tp 3 --vllm 0.40.0", 3, "not a known release"),
        ("dense", "-tp 3 --frobnicate", 3, "no known vLLM has"),
        ("dense", "-tp 2 --vllm 0.40.0", 0, "no MoE layers"),
        ("dense", "-tp 3 VLLM_MOEPAD_DISABLE=pad-heads", 1, "pad-heads"),
    ],
)
def test_the_exit_code_and_the_verdict_agree(model, run, spec, flags, code, words):
    found, out, _ = run(model(spec), flags, "--json")
    report = json.loads(out)
    assert found == code and words in report["summary"]
    assert {"broken": 1, "not-modelled": 3}.get(report["verdict"], 0) == code
    assert ("VLLM_MOEPAD_DRY_RUN=1" in report["summary"]) == (code == 3)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_attention_heads": 9}, "9 attention heads"),
        ({"num_attention_heads": 12, "num_key_value_heads": 3}, "3 key-value heads"),
        ({"intermediate_size": 1001}, "1001 columns"),
    ],
)
def test_a_dense_model_that_tp_cannot_cut_is_mended_if_it_is_listed(model, run, changes, words):
    for architecture, expected in (("LlamaForCausalLM", 0), ("Phi3ForCausalLM", 1)):
        code, out, _ = run(model("dense", architectures=[architecture], **changes), "-tp 2")
        assert code == expected and words in out


@pytest.mark.parametrize(("installed", "code"), [(None, 0), ("0.32.0", 0), ("0.40.0", 3)])
def test_with_no_release_named_or_installed_the_newest_is_a_fair_default(
    model, run, monkeypatch, installed, code
):
    monkeypatch.setattr(releases, "installed_version", lambda: installed)
    for strict in ([], ["--strict"]):
        assert run(model("gpt-oss-120b"), "--gpu h200 -tp 8 -ep", *strict)[0] == code
