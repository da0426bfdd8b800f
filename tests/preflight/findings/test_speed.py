"""`check` advises a change for speed only where the benchmark showed a win."""

import re

import pytest

from moepad.preflight import check
from moepad.preflight.findings.wins import measured

FAST = "VLLM_MOEPAD_ALIGN=fast"
FP8, INT4 = "qwen3-235b", "qwen3-235b gptq-int4"


@pytest.fixture
def report(model):
    return lambda name, gpu, flags, **changes: check(
        model(name, **changes), flags, gpu=f"{gpu} 9999GB", vllm="0.32.0", env={}
    )


def notes(report):
    return {f.id: f for f in report.findings if f.id in ("slow-fallback", "faster-with-ep")}


@pytest.mark.parametrize(
    ("name", "gpu", "flags", "advice"),
    [
        (FP8, "h100", "-tp 8", "slow-fallback faster-with-ep"),
        (FP8, "h100", "-tp 4", ""),
        (FP8, "h100", "-tp 8 -ep", ""),
        (FP8, "h100", "-tp 4 -dp 2", "slow-fallback"),
        (FP8, "h100", "VLLM_TUNED_CONFIG_FOLDER=/tuned -tp 8", "faster-with-ep"),
        (FP8, "h100", "VLLM_MOEPAD_DISABLE=align-shards -tp 8", "faster-with-ep"),
        (FP8, "l40s", "-tp 8", "faster-with-ep"),
        (FP8, "b200", "-tp 8", ""),
        (FP8, "mi300x", "-tp 8", ""),
        (INT4, "h100", "-tp 8", "faster-with-ep"),
        (INT4, "a100", "-tp 8", "slow-fallback faster-with-ep"),
        ("qwen3-235b bf16", "h100", "-tp 8", ""),
    ],
)
def test_which_layouts_get_advice(report, name, gpu, flags, advice):
    assert " ".join(notes(report(name, gpu, flags))) == advice


def test_the_advice_has_the_measured_batch_sizes_and_the_card(report):
    for gpu, key in (("a100", ("TRITON", "slow", "columns")), ("h100", ("HUMMING", "plain", "ep"))):
        [win] = (win for win in measured()[1] if win[:4] == ("int4", *key))
        note = next(iter(notes(report(INT4, gpu, "-tp 8")).values()))
        assert f"{win.gain} times as fast at {win.wins_at} tokens" in note.detail
        assert re.search("measured on an H[12]00", note.symptom)


def test_the_advised_flags_give_the_kernel_that_was_measured(report):
    detail = notes(report(FP8, "h100", "-tp 8"))["faster-with-ep"].detail
    others = [report(FP8, "h100", f"-tp 8 {flags}") for flags in re.findall("`(.*?)`", detail)]
    assert [(each.to_json()["backend"], each.exit_code) for each in others] == [
        ("DEEPGEMM", 0),
        ("FLASHINFER_CUTLASS", 0),
        ("TRITON", 0),
    ]


@pytest.mark.parametrize(
    ("name", "gpu", "aligned"), [(INT4, "a100", ("MARLIN", [192] * 8)), (FP8, "h100", None)]
)
def test_fast_is_advised_and_then_followed(report, name, gpu, aligned):
    advised, chosen = report(name, gpu, "-tp 8"), report(name, gpu, f"{FAST} -tp 8")
    assert [notes(each)["slow-fallback"].handled for each in (advised, chosen)] == [False, True]
    assert advised.to_json()["aligned"] is None and chosen.verdict.value == "clean"
    layer = chosen.to_json()["aligned"]
    assert (layer and (layer["backend"], layer["widths"])) == aligned


def test_where_fast_acts_on_a_kernel_that_was_not_timed_it_says_so(report):
    note = notes(report(FP8, "b200", f"{FAST} -tp 8"))["slow-fallback"]
    assert "times as fast" not in note.detail and "not been measured" in note.symptom
