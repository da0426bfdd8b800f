import ast
import inspect
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import pytest

from moepad.harness import aiter_tuning
from moepad.matrix import compare, runner
from moepad.matrix.cases import BY_ID
from moepad.matrix.serving import server_case
from moepad.matrix.standins import aiter_kernels, labels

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
@pytest.mark.parametrize("name", NVIDIA)
def test_without_flashinfer_the_output_is_the_same_and_the_label_says_so(in_ranks, name):
    real, absent = (
        in_ranks(function, name)[0].value
        for function in (runner.OBSERVE, "rank_stand_ins:without_flashinfer")
    )
    assert real.outputs and compare.identical(real.outputs, absent.outputs)
    assert absent.stand_ins - real.stand_ins == {labels.FLASHINFER_PYTHON}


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


@pytest.mark.gpu
def test_vllms_calls_bind_to_the_installed_aiter(in_ranks):
    spec = PathFinder.find_spec("aiter")
    root = spec and Path(spec.origin).parent
    if not root or not (root / "fused_moe.py").exists():
        pytest.skip("needs AMD's AITER")
    signatures = signatures_in(root / "fused_moe.py", ["fused_moe"])
    signatures |= signatures_in(root / "ops/shuffle.py", ["shuffle_weight", "shuffle_scale"])
    bind_all(calls_in(in_ranks, AMD), signatures)


@needs_flashinfer
@pytest.mark.parametrize(
    ("spoiler", "refusal"),
    [("float", "dtype"), ("short", "must be equal to"), ("wide", "less than or equal to")],
)
def test_flashinfers_own_python_checks_the_output(in_ranks, spoiler, refusal):
    [result] = in_ranks("rank_stand_ins:spoiled_call", "control-monolithic", "output", spoiler)
    assert result.value[0] == "flashinfer"
    assert refusal in result.value[1]


@pytest.mark.parametrize(
    ("name", "argument", "spoiler", "refusal"),
    [
        ("control-monolithic", "output", "strided", "contiguous"),
        ("control-monolithic", "hidden_states", "strided", "contiguous"),
        ("control-monolithic", "gemm2_bias", "short", "wrong shape"),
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
    [result] = in_ranks("rank_stand_ins:spoiled_call", name, argument, spoiler)
    assert refusal in result.value[1]


@pytest.mark.parametrize(
    ("kernel", "pad", "columns"),
    [
        (aiter_tuning.FAULTY[0].stage1, 64, (608, 608)),
        (aiter_tuning.FAULTY[1].stage1, 64, (576, 576)),
        ("flydsl_moe1_afp8_wfp4_bf16_t32x128x256_w2_gui", 64, (640, 640)),
        ("flydsl_moe1_afp4_wfp4_bf16_t32x64x256_w3", 64, (640, 640)),
        ("cktile_moe_stage1", 64, (576, 640)),
        *((tuning.stage1, 0, (640, 640)) for tuning in aiter_tuning.FAULTY),
    ],
)
def test_the_columns_of_640_that_stage_1_computes_and_writes(kernel, pad, columns):
    assert aiter_kernels.stage_1_columns(kernel, 640, pad) == columns


@pytest.mark.parametrize(
    ("tokens", "inner", "heeded"), [(5, 3072, True), (256, 3072, False), (256, 512, True)]
)
def test_gpt_oss_stage_1_heeds_the_pad_but_on_large_batches_at_tp1(tokens, inner, heeded):
    swiglu = aiter_kernels.ActivationType.Swiglu
    problem = aiter_kernels.Problem(tokens, 3072, inner, 128, 4, swiglu, interleaved=True)
    first, _ = aiter_kernels.choose(problem, asked_dtype="")
    assert aiter_kernels.heeds_pads(first, bias=True) == heeded


def test_activations_that_vllm_names_outrank_aiters_own_choice(monkeypatch):
    monkeypatch.delenv("AITER_BF16_FP8_MOE_BOUND", raising=False)
    silu = aiter_kernels.ActivationType.Silu
    decode = aiter_kernels.Problem(1, 5120, 640, 384, 6, silu, interleaved=True)
    assert aiter_kernels.choose(decode, "") == aiter_kernels.CK_TILE
    assert aiter_kernels.choose(decode, aiter_kernels.FP8)[0].startswith("flydsl_moe1_afp8_")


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
