import json
import re
import subprocess
import sys

import pytest

from moepad.preflight import Verdict, check
from moepad.preflight.findings.in_a_log import known_faults

FLASH_TP4 = "--gpu mi355x --vllm 0.32.0 --moe-backend aiter -tp 4"


def test_text(model, run):
    code, out, err = run(model("deepseek-v4.1-flash"), FLASH_TP4)
    assert (code, err) == (3, "")  # its other layers have no rules
    assert "needs the plugin: aiter-intermediate-pad" in " ".join(out.split())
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
    flags = "--gpu h100 --vllm 0.32.0 --gpus 6 --gpu-memory-utilization 0.14 --verbose"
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


GPT_OSS_DP8 = "--gpu b200 --vllm 0.32.0 -dp 8 -ep"


def test_the_answer_comes_first_and_a_mended_finding_takes_one_line(model, run):
    lines = run(model("gpt-oss-120b"), GPT_OSS_DP8)[1].splitlines()
    assert lines[0] == "Result: stock vLLM has errors here, and the plugin mends them all"
    at = lines.index(
        "mended   finalize-width: the experts write 2880 columns into a buffer of 3072"
    )
    assert not lines[at + 1].startswith(" ")
    assert "issues/52051" in run(model("gpt-oss-120b"), GPT_OSS_DP8, "--verbose")[1]


@pytest.mark.parametrize(
    ("terminal", "no_color", "coloured"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_colour_is_for_a_terminal(model, run, monkeypatch, terminal, no_color, coloured):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    out = run(model("gpt-oss-120b"), GPT_OSS_DP8, "VLLM_MOEPAD_DISABLE=finalize-width")[1]
    assert ("\x1b[1;31merror" in out, "\x1b[1;32mmended" in out, "\x1b" in out) == (coloured,) * 3


def test_no_symptom_has_another_models_sizes():
    sizes = {each.id: re.findall(r"\b\d{4,}\b", each.symptom) for each in known_faults().values()}
    assert not any(sizes.values()), sizes


@pytest.mark.parametrize(
    ("words", "closed", "code", "said"),
    [
        ("check --from -", "<&-", 2, "the standard input, which is closed"),
        ("explain -", "<&-", 2, "the standard input, which is closed"),
        ("check MODEL --gpu b200 --vllm 0.32.0", ">&-", 0, ""),
        ("check MODEL --gpu l4 --vllm 0.32.0", "<&- >&- 2>&-", 1, ""),
    ],
)
def test_a_closed_stream(model, words, closed, code, said):
    words = words.replace("MODEL", str(model("gpt-oss-120b"))).split()
    command = ["sh", "-c", f'"$@" {closed}', "sh", sys.executable, "-m", "moepad", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == code and said in done.stderr and "Traceback" not in done.stderr
