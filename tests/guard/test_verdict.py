"""The guard's verdict on models that vLLM really builds."""

import json
from dataclasses import replace

import pytest

from moepad.guard.proof import read_result
from moepad.harness.spec import Experts
from moepad.matrix.cases import BY_ID
from moepad.shared.settings import ALIGN, DISABLE, STRICT

BUILD = "rank_guard:build_model"
CUTLASS = BY_ID["align-nvfp4-cutlass"]
UNMENDED = {DISABLE: "align-shards"}
ONE = replace(BY_ID["control-aligned-marlin"], tp=1)
AITER, ON_AITER = "aiter-intermediate-pad", BY_ID["w4a16-bias"]
NO_ROCM = {"VLLM_PLUGINS": "moepad_cuda,moepad_load"}
DENSE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    **dict.fromkeys(("num_local_experts", "num_experts_per_tok", "quantization_config")),
}


def test_a_mended_layout_gets_one_line_for_the_engine(in_ranks):
    first, second = (r.value for r in in_ranks(BUILD, CUTLASS, env={STRICT: "1"}))
    assert first[0]["verdict"] == second[0]["verdict"] == "mended"
    assert len(first[1]) == 1 and second[1] == []
    assert "TP2 on FLASHINFER_CUTLASS" in first[1][0] and "nvfp4-gated-alignment" in first[1][0]


def test_a_draft_is_judged_by_the_format_that_it_was_built_in(in_ranks):
    for result in in_ranks("rank_guard:with_a_bf16_draft", CUTLASS, env={STRICT: "1"}):
        assert result.value == ("mended", "UnquantizedFusedMoEMethod")


def test_a_release_that_nobody_has_seen_is_judged_like_any_other(in_ranks):
    guard, [line], imported = in_ranks(BUILD, ONE, "rules", {}, "another release")[0].value
    assert (guard["verdict"], imported) == ("clean", False) and line.startswith("INFO")


def refusal(in_ranks, *arguments, env=None):
    results = in_ranks(*arguments, env=env, may_fail=True)
    return next((r.error for r in results if r.error.startswith("RefusedError")), "")


def test_a_disabled_fix_is_consent_but_not_in_strict_mode(in_ranks):
    guard, [line], *_ = in_ranks(BUILD, CUTLASS, env=UNMENDED)[0].value
    assert (guard["verdict"], guard["findings"]) == ("broken", ["nvfp4-gated-alignment"])
    assert line.startswith("ERROR") and "turns align-shards off" in line
    error = refusal(in_ranks, BUILD, CUTLASS, env=UNMENDED | {STRICT: "1"})
    assert "nvfp4-gated-alignment" in error and STRICT in error
    off = in_ranks(BUILD, CUTLASS, "off", env=UNMENDED | {STRICT: "1"})[0].value
    assert off[0]["verdict"] == "off"


@pytest.mark.fault("w4a16-bias")
def test_a_needed_fix_that_is_not_applied_refuses_by_default(in_ranks):
    assert in_ranks(BUILD, ON_AITER)[0].value[0]["verdict"] == "mended"
    error = refusal(in_ranks, BUILD, ON_AITER, "rules", {}, AITER)
    assert f"{AITER} is NOT applied: its target has gone" in error and f"{DISABLE}={AITER}" in error
    assert "VLLM_PLUGINS leaves out moepad_rocm" in refusal(in_ranks, BUILD, ON_AITER, env=NO_ROCM)
    consent = in_ranks(BUILD, ON_AITER, env=NO_ROCM | {DISABLE: AITER})[0].value[0]
    assert (consent["verdict"], consent["findings"]) == ("broken", [AITER])


@pytest.mark.fault("w4a16-bias")
def test_so_does_one_that_is_lost_during_the_load(in_ranks):
    error = refusal(in_ranks, "rank_guard:lose_the_fix_while_loading", ON_AITER)
    assert f"{AITER} is NOT applied" in error and "This model needs it" in error


@pytest.mark.fault("w4a16-bias")
def test_a_model_that_is_built_in_another_way_is_judged_before_its_conversion(in_ranks):
    arguments = (BUILD, ON_AITER, "rules", {}, "another way to build")
    assert "leaves out moepad_rocm" in refusal(in_ranks, *arguments, env=NO_ROCM)


@pytest.mark.parametrize(
    ("case", "changes", "verdict"),
    [(ONE, {}, "clean"), (replace(ONE, vendor="amd"), DENSE, "no-moe-layers")],
    ids=["NVIDIA", "dense on AMD"],
)
def test_a_fix_that_is_not_needed_stops_nothing(in_ranks, case, changes, verdict):
    lost = in_ranks(BUILD, case, "rules", changes, AITER, env={STRICT: "1"})
    left_out = in_ranks(BUILD, case, "rules", changes, env=NO_ROCM | {STRICT: "1"})
    assert lost[0].value[0]["verdict"] == left_out[0].value[0]["verdict"] == verdict


@pytest.mark.parametrize(
    ("case", "spoil", "words"),
    [
        (ONE, "another kernel", "kernel takes are unknown"),
        (BY_ID["control-monolithic"], "another loader", "--load-format from_a_peer has not been"),
    ],
    ids=["a kernel", "a loader"],
)
def test_what_it_does_not_know_stops_only_a_strict_server(in_ranks, case, spoil, words):
    guard, [line], _ = in_ranks(BUILD, case, "rules", {}, spoil)[0].value
    assert guard["verdict"] == "unknown" and words in line
    assert STRICT in refusal(in_ranks, BUILD, case, "rules", {}, spoil, env={STRICT: "1"})


def test_a_model_that_the_guard_never_saw_is_refused_only_if_a_fix_is_missing(in_ranks):
    assert in_ranks("rank_guard:load_past_the_guard", ONE)[0].value == "unknown"
    assert "without showing it" in refusal(
        in_ranks, "rank_guard:load_past_the_guard", ONE, env=NO_ROCM
    )


def test_vllms_own_error_is_put_down_to_the_fix_that_was_left_out(in_ranks):
    case, env = BY_ID["align-512-tp3"], {"VLLM_PLUGINS": "moepad_cuda"}
    log = "".join(r.log for r in in_ranks(BUILD, case, env=env, may_fail=True))
    assert "VLLM_PLUGINS leaves out moepad_load, which has align-shards" in log


def test_a_loader_that_catches_the_refusal_gets_it_again(in_ranks):
    assert "--load-format model_share" in refusal(in_ranks, "rank_guard:build_twice", CUTLASS)


BF16 = replace(ONE, experts=Experts("bf16", 256, 256, count=3), backend="triton")
PADDED = BY_ID["control-monolithic"]
HAZARDS = {
    "no-token-batching": (replace(BF16, backend="batched_triton"), {}),
    "kernel-drops-bias": (replace(BF16, backend="flashinfer_cutlass"), {"moe.has_bias": True}),
    "router-expert-count": (BF16, {"layer.scoring_func": "sqrtsoftplus"}),
    "no-weight-layout": (replace(BY_ID["align-ct-mxfp4-704-tp2"], vendor="amd", tp=1), {}),
    "shard-overflow": (PADDED, {"moe.intermediate_size_per_partition": 160}),
    "loader-ignores-padding": (PADDED, {"text.model_type": "inkling_model"}),
}


@pytest.mark.parametrize("finding", HAZARDS)
def test_a_hazard_that_would_strike_after_the_load_is_refused(in_ranks, finding):
    case, changes = HAZARDS[finding]
    findings, fatal = in_ranks("rank_guard:hazards_of", case, changes)[0].value
    assert finding in findings and fatal


@pytest.mark.parametrize("on_input", [True, False], ids=["Llama-4", "others"])
def test_a_kernel_that_would_apply_the_routers_weights_twice_is_found(in_ranks, on_input):
    findings = in_ranks("rank_guard:on_flashinfer_b12x", BF16, on_input)[0].value
    assert ("b12x-unsupported" in findings) == on_input


def test_a_dense_model_gets_its_line_without_the_rules_or_a_proof(in_ranks):
    guard, [line], imported = in_ranks(BUILD, ONE, "prove", DENSE)[0].value
    assert (guard["verdict"], guard["proof"], imported) == ("no-moe-layers", "not-run", False)
    assert "no MoE layers" in line


@pytest.mark.parametrize(
    ("verdict", "writable", "runs"),
    [("right", True, [1, 1, 2]), ("right", False, [1, 2, 3]), ("broken", True, [1, 2, 3])],
)
def test_the_proof_runs_once_for_a_node_and_only_a_pass_is_kept(
    in_ranks, tmp_path, verdict, writable, runs
):
    (tmp_path / "file").touch()
    cache = tmp_path / ("cache" if writable else "file/cache")
    starts = [{}, {"VLLM_PORT": "1"}, {ALIGN: "fast"}]
    for result in in_ranks("rank_guard:proofs", CUTLASS, verdict, cache, starts):
        assert result.value == [(verdict, count) for count in runs]


def test_prove_takes_the_live_flags_and_without_a_gpu_cannot_tell(in_ranks):
    found = in_ranks("rank_guard:prove_without_a_gpu", ONE)[0].value
    assert found.verdict == "unknown" and "GPU" in found.words


@pytest.mark.parametrize(
    ("kind", "detail", "verdict", "fatal"),
    [
        ("ok", "", "right", False),
        ("wrong", "off by 73%", "broken", True),
        ("nan", "", "broken", True),
        ("error", "Invalid thread config", "broken", True),
        ("error", "CUDA out of memory", "unknown", False),
        ("unknown", "cannot write this format", "unknown", False),
    ],
)
def test_a_wrong_result_or_a_crash_stops_any_server(kind, detail, verdict, fatal):
    cases = [{"id": "experts", "fixed": {"kind": kind, "detail": detail}}]
    found = read_result(json.dumps({"ok": kind == "ok", "problem": None, "cases": cases}), "")
    assert (found.verdict, found.fatal) == (verdict, fatal)


@pytest.mark.parametrize("launcher", ["mp", "external_launcher", "elastic"])
def test_a_worker_sees_its_peers_and_counts_each_once(in_ranks, launcher):
    found = in_ranks("rank_guard:status_under", replace(ONE, dp=2), launcher)
    assert [r.value for r in found] == [(0, 2, [(1, "layer of 1")]), (1, 2, [(0, "layer of 0")])]


def test_a_spawned_engine_can_be_asked_too(in_ranks):
    assert in_ranks("rank_guard:engine_that_loads_its_plugins_late", ONE)[0].value == (False, True)
