"""The B12x backends of DGX Sparks and RTX PRO 6000 cards. tools.compare holds these to vLLM."""

import pytest

from moepad.preflight import check
from moepad.preflight.rules.priorities import FORCE_A16
from moepad.shared.kernels import BY_BACKEND

B12X, FLASHINFER = "--moe-backend b12x", "--moe-backend flashinfer_b12x"
A16 = f"{FORCE_A16}=1"
QWEN, MINIMAX = "qwen3-235b modelopt-nvfp4", "minimax-m3 modelopt-nvfp4"


@pytest.fixture
def judged(model):
    def judge(name, flags, vllm="0.32.0", gpu="NVIDIA GB10", **changes):
        return check(model(name, **changes), flags, gpu=f"{gpu} 9999GB", vllm=vllm, env={})

    return judge


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


@pytest.mark.parametrize("gpu", ["NVIDIA GB10", "sm121", "RTX PRO 6000 Blackwell Server Edition"])
@pytest.mark.parametrize(
    ("name", "flags", "backend"),
    [
        (QWEN, B12X, "B12X"),
        (QWEN, FLASHINFER, "FLASHINFER_B12X"),
        (MINIMAX, f"{A16} {B12X}", "B12X"),
        ("deepseek-v4", B12X, "B12X_MXFP4_MXFP8"),
        ("deepseek-v4", f"{A16} {B12X}", "B12X_MXFP4_BF16"),
        ("qwen3-235b ct-mxfp4", B12X, "B12X_MXFP4_MXFP8"),
    ],
)
def test_the_backend_is_named_and_said_not_to_have_run(judged, gpu, name, flags, backend):
    report = judged(name, f"{flags} -tp 2", gpu=gpu)
    data = report.to_json()
    assert (data["backend"], errors(report), data["not_modelled"]) == (backend, [], None)
    assert any("none of its kernels has been run" in note for note in data["assumptions"])


@pytest.mark.parametrize(
    ("name", "flags", "where", "why"),
    [
        (QWEN, f"{B12X} -tp 2 -ep", {}, "expert parallelism"),
        (QWEN, f"{FLASHINFER} -tp 2 -ep", {}, "expert parallelism"),
        (QWEN, f"{B12X} --enable-lora", {}, "LoRA"),
        (QWEN, B12X, {"gpu": "h200"}, "on h200"),
        (QWEN, B12X, {"vllm": "0.28.0"}, "cannot run these nvfp4"),
        ("qwen3-235b ct-mxfp4", B12X, {"vllm": "0.28.0"}, "cannot run these mxfp4"),
        ("qwen3-235b bf16", B12X, {}, "cannot run these bf16"),
        ("gpt-oss-120b", B12X, {}, "swigluoai"),
        ("gemma-4", B12X, {}, "gelu_tanh"),
        ("gemma-4", FLASHINFER, {"vllm": "0.27.1"}, "gelu_tanh"),
        (MINIMAX, B12X, {}, f"without {A16}"),
    ],
)
def test_what_vllm_refuses_is_an_error_with_its_reason(judged, name, flags, where, why):
    [error] = errors(judged(name, flags, **where))
    assert (error.id, error.handled) == ("no-backend", False) and why in error.detail


@pytest.mark.parametrize(
    ("name", "flags", "live", "allocated"),
    [
        ("deepseek-v4", f"{B12X} -dp 5", [640, 608, 608, 608, 608], 640),
        ("deepseek-v3 ct-mxfp4", f"{B12X} -dp 3", [704, 672, 672], 704),
        ("deepseek-v3 modelopt-nvfp4", f"{B12X} -dp 3", [688, 688, 672], 704),
        ("deepseek-v3 modelopt-nvfp4", f"{FLASHINFER} -dp 3", [688, 688, 672], 768),
        ("nemotron-3-nano", FLASHINFER, [1856], 1920),
    ],
)
def test_the_plugin_pads_to_the_kernels_tile(judged, name, flags, live, allocated):
    data = judged(name, flags).to_json()
    assert data["verdict"] == "mended"
    assert (data["aligned"]["live"], data["aligned"]["allocated"]) == (live, allocated)


@pytest.mark.parametrize(("name", "allocated"), [(QWEN, 128), ("nemotron-3-nano", 1920)])
def test_what_vllm_pads_itself_is_left_alone(judged, name, allocated):
    report = judged(name, f"{B12X} -dp {16 if name == QWEN else 1}")
    data = report.to_json()
    assert not errors(report) and not data["aligned"]
    assert data["intermediate"]["allocated"] == allocated


@pytest.mark.parametrize(
    ("vllm", "align", "verdict"),
    [("0.26.0", "needed", "broken"), ("0.26.0", "fast", "mended"), ("0.27.1", "needed", "clean")],
)
def test_flashinfer_pads_half_a_tile_itself_from_0_27(judged, vllm, align, verdict):
    report = judged(QWEN, f"VLLM_MOEPAD_ALIGN={align} {FLASHINFER} -tp 8", vllm)
    assert report.to_json()["verdict"] == verdict
    assert "b12x-alignment" in {finding.id for finding in report.findings}


@pytest.mark.parametrize(
    ("name", "flags", "vllm", "stops"),
    [
        (QWEN, f"{FLASHINFER} -tp 2 -ep", "0.24.0", True),
        ("llama-4 modelopt-nvfp4", FLASHINFER, "0.32.0", True),
        ("llama-4 modelopt-nvfp4", B12X, "0.32.0", True),
        ("llama-4 modelopt-nvfp4", f"{A16} {B12X}", "0.32.0", False),
    ],
)
def test_what_vllm_picks_it_for_and_it_cannot_do(judged, name, flags, vllm, stops):
    found = [error.id for error in errors(judged(name, flags, vllm))]
    assert found == (["b12x-unsupported"] if stops else [])


@pytest.mark.parametrize("backend", ["B12X", "FLASHINFER_B12X"])
def test_shards_saved_on_it_are_taken_for_converted_even_without_a_gate(backend):
    assert BY_BACKEND[backend].reorders(gated=False)
