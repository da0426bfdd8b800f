"""The guard's verdict on models that vLLM really builds."""

import json
from dataclasses import replace
from importlib.metadata import version

import pytest

from moepad.guard.proof import read_result
from moepad.matrix.cases import BY_ID
from moepad.shared.settings import ALIGN, DISABLE, STRICT

BUILD = "rank_guard:build_model"
CUTLASS = BY_ID["align-nvfp4-cutlass"]
UNMENDED = {DISABLE: "align-shards"}
ONE = replace(BY_ID["control-aligned-marlin"], tp=1)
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


@pytest.mark.parametrize("patch", ["1", "7+cu129", "0.post1"])
def test_a_patch_release_has_the_rules_of_its_release(in_ranks, patch):
    patched = f"{version('vllm').rpartition('.')[0]}.{patch}"
    assert in_ranks(BUILD, ONE, "rules", {}, patched)[0].value[0]["verdict"] == "clean"


def test_an_error_that_no_enabled_fix_mends_is_logged_and_strict_refuses_it(in_ranks):
    guard, [line], *_ = in_ranks(BUILD, CUTLASS, env=UNMENDED)[0].value
    assert (guard["verdict"], guard["findings"]) == ("broken", ["nvfp4-gated-alignment"])
    assert line.startswith("ERROR") and "--moe-backend flashinfer_trtllm" in line
    assert "--enable-expert-parallel" not in line  # two ranks do not divide its three experts
    refused = in_ranks(BUILD, CUTLASS, env=UNMENDED | {STRICT: "1"}, may_fail=True)
    assert any("nvfp4-gated-alignment" in r.error and STRICT in r.error for r in refused)
    off = in_ranks(BUILD, CUTLASS, "off", env=UNMENDED | {STRICT: "1"})[0].value
    assert (off[0]["verdict"], off[2]) == ("off", False)


def test_the_backend_is_the_one_that_vllm_chose(in_ranks):
    """The rules expect TRTLLM on a B200, which would be fine at this size."""
    changed = in_ranks("rank_guard:with_backend_chosen_behind_the_flags", CUTLASS, env=UNMENDED)
    assert changed[0].value == ["nvfp4-gated-alignment"]


@pytest.mark.parametrize(
    ("changes", "spoil", "words"),
    [
        ({}, "0.32.0rc1", "not a known release"),
        ({}, "0.99.0", "0.99.0 is not a known release"),
        ({}, "gpu", "sm70"),
        ({}, "itself", "ValueError"),
        ({}, "model", "is not known"),
    ],
)
def test_what_it_cannot_tell_never_stops_a_server(in_ranks, changes, spoil, words):
    guard, [line], *_ = in_ranks(BUILD, ONE, "rules", changes, spoil, env={STRICT: "1"})[0].value
    assert guard["verdict"] == "unknown"
    assert "could not tell" in line and words in line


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
        ("error", "Invalid thread config", "broken", False),
        ("error", "CUDA out of memory", "unknown", False),
        ("unknown", "cannot write this format", "unknown", False),
    ],
)
def test_only_a_wrong_result_stops_a_server_that_is_not_strict(kind, detail, verdict, fatal):
    cases = [{"id": "experts", "fixed": {"kind": kind, "detail": detail}}]
    found = read_result(json.dumps({"ok": kind == "ok", "problem": None, "cases": cases}), "")
    assert (found.verdict, found.fatal) == (verdict, fatal)


@pytest.mark.parametrize("launcher", ["mp", "external_launcher", "elastic"])
def test_a_worker_sees_its_peers_and_counts_each_once(in_ranks, launcher):
    found = in_ranks("rank_guard:status_under", replace(ONE, dp=2), launcher)
    assert [r.value for r in found] == [(0, 2, [(1, "layer of 1")]), (1, 2, [(0, "layer of 0")])]


def test_a_spawned_engine_can_be_asked_too(in_ranks):
    assert in_ranks("rank_guard:engine_that_loads_its_plugins_late", ONE)[0].value == (False, True)
