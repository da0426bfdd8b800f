import json
import subprocess
import sys

import pytest

from moepad.preflight import Verdict, check

FLASH_TP4 = "--gpu mi355x --vllm 0.32.0 --moe-backend aiter -tp 4"


def test_text(model, run):
    code, out, err = run(model("deepseek-v4.1-flash"), FLASH_TP4)
    assert (code, err) == (0, "")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "Backend AITER_MXFP4_BF16" in lines
    assert "intermediate 2304 576 640 " + "#" * 29 + "." * 3 in lines
    assert "AITER hidden_pad 0; intermediate_pad 64 stock, 0 fixed" in lines
    assert "--tensor-parallel-size 4 --enable-expert-parallel # 0.0 GiB of padding" in lines
    assert "assumed VLLM_ROCM_USE_AITER=1" in out


def test_uneven_ranks_get_a_bar_each(model, run):
    out = " ".join(run(model("gpt-oss-120b"), "--gpu b200 --vllm 0.35.0 -tp 16")[1].split())
    assert "ranks 0-14 2880 192 256 " + "#" * 24 + "." * 8 in out
    assert "rank 15 2880 0 256 " + "." * 32 in out


def test_json(model, run):
    data = json.loads(run(model("deepseek-v4.1-flash"), FLASH_TP4, "--json")[1])
    assert (data["schema"], data["verdict"], data["vllm"]) == (1, "mended", "0.32.0")
    finding = data["findings"][0]
    assert finding.keys() == {
        "id",
        "severity",
        "handled",
        "plugin",
        "detail",
        "symptom",
        "upstream",
    }
    assert "576 live columns are padded to 640" in finding["detail"]


@pytest.mark.parametrize(
    ("name", "gpu", "vllm", "flags", "nearest"),
    [
        ("gpt-oss-120b", "b200", "0.26.0", "-dp 8 -ep", "--tensor-parallel-size 8 --enable-e"),
        ("nemotron-3-nano", "b200", "0.35.0", "-tp 8 -pp 2", "--pipeline-parallel-size 2 --enable"),
        ("kimi-k3", "b200", "0.35.0", "-tp 32", "--tensor-parallel-size 32 --enable-e"),
        ("gemma-4 bf16", "b200", "0.26.0", "", "--moe-backend triton"),
    ],
)
def test_suggested_flags_are_clean_when_pasted(model, name, gpu, vllm, flags, nearest):
    report = check(model(name), flags, gpu=gpu, vllm=vllm, env={})
    suggestions = [each["flags"] for each in report.to_json()["alternatives"]]
    assert nearest in suggestions[0]
    for suggestion in suggestions:
        pasted = check(model(name), suggestion, gpu=gpu, vllm=vllm, env={})
        assert pasted.verdict is Verdict.CLEAN
        assert pasted.result.d.layout.gpus == report.result.d.layout.gpus


def test_a_good_layout_gets_no_suggestion(model):
    assert (
        check(model("deepseek-v4"), "-tp 8", gpu="b200", vllm="0.35.0", env={}).alternatives == ()
    )


def test_ranking(model, run):
    args = (model("gpt-oss-120b"), "--gpu b200 --vllm 0.26.0 --gpus 8 -pp 1")
    layouts = json.loads(run(*args, "--json")[1])["layouts"]
    assert [each["verdict"] for each in layouts] == ["clean"] * 2 + ["mended"] * 6
    assert layouts[0]["padding_gib"] < layouts[1]["padding_gib"]
    code, out, _ = run(*args)
    assert code == 0 and "Best: --tensor-parallel-size 8 --enable-expert-parallel" in out


def test_ranking_names_the_impossible_and_fails_if_all_are_broken(model, run):
    flags = "--gpu h100 --gpus 6 --gpu-memory-utilization 0.14"
    code, out, _ = run(model("gpt-oss-120b ct-mxfp4"), flags)
    assert code == 1 and "Impossible: DP6: each GPU would hold" in out and "Best:" not in out


def test_imports_nothing_heavy(model):
    script = (
        "import sys; from moepad.cli.main import main; main(sys.argv[1:]);"
        "print({'torch', 'vllm', 'numpy', 'yaml', 'huggingface_hub'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, "check", model("deepseek-v4.1-flash")]
    out = subprocess.check_output(command + FLASH_TP4.split(), text=True)
    assert "aiter-intermediate-pad" in out and out.endswith("set()\n")
