import ast
import inspect
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import pytest

from moepad.matrix import compare
from moepad.matrix.cases import BY_ID
from moepad.matrix.serving import server_case

NVIDIA = ("modular-without-dp", "control-monolithic", "control-mxfp8")
AMD = ("w4a16", "w4a16-bias", "w4a4", "control-situ", "control-fp8")
needs_flashinfer = pytest.mark.skipif(not find_spec("flashinfer"), reason="needs FlashInfer")


def calls_in(in_ranks, names):
    return {call for name in names for call in in_ranks("rank_stand_ins:calls", name)[0].value}


def bind_all(calls, signatures):
    for name, positional, keywords in calls:
        if name in signatures:
            signatures[name].bind(*range(positional), **dict.fromkeys(keywords))
    assert set(signatures) <= {name for name, _, _ in calls}


@needs_flashinfer
def test_vllms_calls_bind_to_the_installed_flashinfer(in_ranks):
    names = [
        "trtllm_fp4_block_scale_routed_moe", "trtllm_fp4_block_scale_moe", "mxfp8_quantize",
        "block_scale_interleave",
    ]  # fmt: skip
    signatures = in_ranks("rank_stand_ins:flashinfer_signatures", NVIDIA[0], names)[0].value
    bind_all(calls_in(in_ranks, NVIDIA), signatures)


@needs_flashinfer
def test_our_row_orders_are_flashinfers(in_ranks):
    assert in_ranks("rank_stand_ins:row_orders_match", NVIDIA[0])[0].value == [True, True]


def signatures_in(file, names):
    """From the source, since importing AITER starts its compiler."""
    found = {}
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.FunctionDef) and node.name in names:
            required = len(node.args.args) - len(node.args.defaults)
            empty, kind = inspect.Parameter.empty, inspect.Parameter.POSITIONAL_OR_KEYWORD
            found[node.name] = inspect.Signature(
                inspect.Parameter(arg.arg, kind, default=empty if i < required else None)
                for i, arg in enumerate([*node.args.args, *node.args.kwonlyargs])
            )
    assert set(found) == set(names)
    return found


def test_vllms_calls_bind_to_the_installed_aiter(in_ranks):
    spec = PathFinder.find_spec("aiter")
    root = spec and Path(spec.origin).parent
    if not root or not (root / "fused_moe.py").exists():
        pytest.skip("needs AMD's AITER")
    signatures = signatures_in(root / "fused_moe.py", ["fused_moe"])
    signatures |= signatures_in(root / "ops/shuffle.py", ["shuffle_weight", "shuffle_scale"])
    bind_all(calls_in(in_ranks, AMD), signatures)


@pytest.mark.parametrize(
    ("name", "argument", "spoiler", "refusal"),
    [
        ("control-monolithic", "output", "float", "output must be bf16"),
        ("control-monolithic", "output", "short", "a row for each token"),
        ("control-monolithic", "output", "wide", "no wider"),
        ("control-monolithic", "output", "strided", "contiguous"),
        ("control-monolithic", "hidden_states", "half", "bf16 or fp8"),
        ("control-monolithic", "gemm1_weights", "short", "wrong shape"),
        ("control-monolithic", "gemm2_weights_scale", "float", "must be fp8"),
        ("w4a16-bias", "dtype", "word", "unsupported out dtype"),
        ("w4a16-bias", "w1", "narrow", "Invalid MoE weight"),
        ("w4a16-bias", "gate_mode", "word", "not a valid GateMode"),
        ("w4a16-bias", "bias1", "half", "bias must be float32"),
        ("w4a16-bias", "topk_ids", "long", "must be int32"),
        ("w4a16-bias", "w1_scale", "none", "scales are required"),
    ],
)
def test_stand_ins_refuse_bad_arguments(in_ranks, name, argument, spoiler, refusal):
    [result] = in_ranks("rank_stand_ins:spoiled_call", name, argument, spoiler, may_fail=True)
    assert refusal in result.error


@pytest.mark.parametrize("name", ["gpt-oss-aiter-tp1", "v41-tp4-576-to-640"])
def test_tolerances_admit_fp8_activations_but_not_one_dropped_block(in_ranks, name):
    rounded, dropped = (
        in_ranks("rank_stand_ins:error_of", replace(BY_ID[name], tp=1), change)[0].value
        for change in ("round to FP8", "drop a block")
    )
    assert rounded < compare.FP8_TOLERANCE < dropped
    assert compare.BF16_TOLERANCE < compare.FP8_TOLERANCE


def test_the_servers_tolerance_catches_one_dropped_block(in_ranks):
    case = replace(BY_ID["serve-gpt-oss-dp2-ep"], dp=1)
    [result] = in_ranks(
        "rank_stand_ins:logprob_shift_of_a_dropped_block", case, server_case.PROMPTS
    )
    assert result.value > server_case.FP8_TOLERANCE > server_case.TOLERANCE
