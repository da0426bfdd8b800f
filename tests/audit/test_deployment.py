"""`revert-check` for one deployment. It needs no vLLM."""

import json
from pathlib import Path

import pytest

from moepad.cli.main import main

MODELS = Path(__file__).parents[1] / "preflight/models"
GPT_OSS, QWEN = MODELS / "gpt-oss-120b.json", MODELS / "qwen3-235b.json"


@pytest.fixture
def ask(capsys):
    def run(words):
        return main(["revert-check", *words.split()]), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("flags", "code", "answer"),
    [
        ("--vllm 0.32.0 -dp 8 -ep", 1, "keep finalize-width. Why: the experts write 2880 columns"),
        ("--vllm 0.32.0 -dp 8 -ep VLLM_MOEPAD_DISABLE=all", 1, "keep finalize-width"),
        ("--vllm 0.32.0 -tp 8", 0, "finalize-width may go: this deployment does not need it"),
        ("--vllm 0.33.0 -dp 8 -ep", 0, "finalize-width may go"),
        ("--vllm 0.40.0 -dp 8 -ep", 3, "cannot tell, so keep finalize-width"),
    ],
)
def test_the_answer_and_its_reason_come_first(ask, flags, code, answer):
    found, out, _ = ask(f"finalize-width {GPT_OSS} --gpu b200 {flags}")
    assert found == code and out.startswith(f"Result: {answer}")


def test_without_a_fix_it_names_every_one_that_is_needed(ask):
    code, out, _ = ask(f"vllm serve {QWEN} -tp 3 -ep --gpu h200 --vllm 0.35.0 --json")
    kept = {fix["id"] for fix in json.loads(out)["fixes"] if fix["verdict"] == "keep"}
    assert (code, kept) == (1, {"pad-heads", "pad-vocab", "pad-experts"})


def test_a_fix_is_kept_for_a_finding_of_another_name(ask):
    code, out, _ = ask(f"align-shards {MODELS / 'gemma-4.json'} --gpu b200 --vllm 0.32.0 -tp 8")
    assert code == 1 and out.startswith("Result: keep align-shards")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("finalise-width", "there is no fix"),
        ("finalize-width --gpu b200", "need a model"),
        (f"{GPT_OSS} --repeat 3", "take no model"),
    ],
)
def test_bad_input(ask, words, cause):
    code, _, err = ask(words)
    assert code == 2 and cause in err
