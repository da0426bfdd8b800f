"""Input that `check` could misread, and what its result line owes the operator."""

import json

import pytest

TP8_ERROR = "split-quant-group"


@pytest.fixture
def gemma(model, run):
    def ask(*words):
        code, out, err = run(model("gemma-4"), "--gpu b200 --vllm 0.32.0 --json", *words)
        return code, json.loads(out) if out else err

    return ask


@pytest.mark.parametrize("flag", ["--tensor", "--tensor-p", "--tensor_parallel", "-t"])
def test_an_abbreviation_is_read_as_vllm_reads_it(gemma, flag):
    assert gemma(flag, "8")[1]["layout"]["tp"] == 8


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["-TP", "8"], "did you mean -tp"),
        (["-tensor-parallel-size", "8"], "did you mean --tensor-parallel-size"),
        (["--Tensor-Parallel-Size", "8"], "did you mean --tensor-parallel-size"),
        (["--tensorparallel", "8"], "did you mean --tensor-parallel-size"),
        (["-d", "8"], "could be any of"),
        (["--trust-remote-code -tp 8"], "take the quotes off"),
        (["--port=1 -tp 8"], "take the quotes off"),
        (["--vllm-version", "0.26.0"], "did you mean --vllm"),
        (["--num-gpus", "8"], "did you mean --gpus"),
        (["-tp", "$TP"], "cannot resolve ${TP}"),
        (["--port", "1", "${MORE}"], "cannot resolve ${MORE}"),
        (["--gpu", "h200 b200"], "more than one GPU"),
    ],
)
def test_what_may_hide_a_layout_is_an_error(gemma, words, cause):
    code, err = gemma(*words)
    assert code == (3 if "cannot resolve" in cause else 2) and cause in str(err)


@pytest.mark.parametrize(
    "text", ["apiVersion: v1\nkind: Pod", "engine: {tp: 8}", "a: !!bool maybe"]
)
def test_a_config_file_that_is_something_else(gemma, tmp_path, text):
    (tmp_path / "file.yaml").write_text(text)
    code, err = gemma("--config", str(tmp_path / "file.yaml"))
    assert code == 2 and "file.yaml" in err


@pytest.mark.parametrize("words", ["-e VLLM_ROCM_USE_AITER=1", "--port 1 VLLM_ROCM_USE_AITER=1"])
def test_a_pasted_variable_is_never_dropped(model, run, words):
    out = run(model("gpt-oss-120b"), f"--gpu mi355x --vllm 0.32.0 -tp 8 {words}")[1]
    assert "AITER_MXFP4_BF16" in out
    assert "needs the plugin: aiter-intermediate-pad" in " ".join(out.split())
    assert "no known padding error" not in out


def test_lists_give_a_row_each_and_the_worst_code(model, run):
    flags = "--gpu h200,b200 --vllm 0.26.0,0.35.0 -tp 2 VLLM_MOEPAD_DISABLE=all"
    code, out, _ = run(model("gemma-4"), flags, "--json")
    rows = [(row["gpu"], row["vllm"], row["verdict"]) for row in json.loads(out)["deployments"]]
    assert [row for row in rows if row[2] != "clean"] == [("b200", "0.26.0", "broken")]
    assert (code, len(rows)) == (1, 4)
    assert "Result: 3 clean, 1 broken" in run(model("gemma-4"), flags)[1]


def test_a_quantisation_file_that_seems_to_be_missing(model, run, tmp_path):
    folder = model("gemma-4 bf16").rename(tmp_path / "Gemma-4-NVFP4")
    assert "seems to be missing" in json.loads(run(folder, "--gpu b200 --json")[1])["summary"]
    assert run(folder, "--gpu h100 --vllm 0.32.0")[0] == 3
    index = folder / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"layers.0.experts.0.up_proj.weight_scale": "a"}}')
    assert run(folder, "--gpu b200")[::2][0] == 2
    index.unlink()
    (folder / "hf_quant_config.json").symlink_to("gone")
    code, _, err = run(folder, "--gpu b200")
    assert code == 2 and "a link to a file that is not there" in err


def test_an_override_that_does_not_fit_is_blamed_on_the_flag(model, run):
    code, _, err = run(model("qwen3-235b"), '--gpu h100 --hf-overrides {"text_config":{"a":1}}')
    assert code == 2 and "--hf-overrides sets 'text_config'" in err


def test_the_result_line_has_what_was_assumed(model, run, gemma):
    assert "no known vLLM has --frobnicate" in gemma("--frobnicate", "1")[1]["summary"]
    out = " ".join(run(model("gemma-4"), "--gpu b200 --vllm 0.99.0")[1].split())
    assert out.startswith("Result: cannot tell: vLLM 0.99.0 is not a known release")


@pytest.mark.parametrize(
    ("spec", "flags", "strict"),
    [
        ("qwen3-235b bf16", "--gpu h100 --vllm 0.32.0 -pp 8", 0),
        ("nemotron-3-nano", "--gpu b200 --vllm 0.27.1", 1),
    ],
)
def test_strict(model, run, spec, flags, strict):
    assert (run(model(spec), flags)[0], run(model(spec), flags, "--strict")[0]) == (0, strict)


def test_an_unknown_gpu_gets_what_holds_on_every_gpu(model, run):
    for flags, code, ids in (("", 3, []), ("-tp 8 VLLM_MOEPAD_DISABLE=all", 1, [TP8_ERROR])):
        found, out, _ = run(model("gemma-4"), f"--gpu t4 --vllm 0.32.0 --json {flags}")
        report = json.loads(out)
        assert (found, report["gpu"], [f["id"] for f in report["findings"]]) == (code, "t4", ids)


def test_batched_triton_is_never_advised(model, run):
    flags = "--gpu b200 --vllm 0.32.0 --json"
    report = json.loads(run(model("gemma-4 bf16"), flags)[1])
    assert report["alternatives"] and "batched" not in str(report["alternatives"])
    assert run(model("gemma-4 bf16"), f"{flags} --moe-backend batched_triton")[0] == 1


def test_no_layout_is_advised_that_this_release_refuses(model, run):
    flags = "--gpu b200 -pcp 2 --gpus 8 --json --vllm"
    for release, with_dp in (("0.29.0", False), ("0.30.0", True)):
        layouts = json.loads(run(model("gemma-4"), flags, release)[1])["layouts"]
        assert any(each["layout"]["dp"] > 1 for each in layouts) == with_dp


def test_mega_moe_fp16_and_quantising_at_load(model, run):
    def ask(spec, flags):
        code, out, _ = run(model(spec), f"--vllm 0.32.0 --json {flags}")
        return code, json.loads(out)["backend"], json.loads(out)["model"]["format"]

    mega = "--gpu b200 -dp 8 --moe-backend deep_gemm_mega_moe"
    assert ask("deepseek-v4", f"{mega} -ep") == (0, "DEEPGEMM_MEGA_MOE", "mxfp4")
    assert ask("deepseek-v4", mega)[0] == 1
    assert ask("qwen3-235b bf16", "--gpu a100 -pp 32 --dtype half") == (0, "TRITON", "fp16")
    assert ask("qwen3-235b bf16", "--gpu a100 -pp 32 -q fp8") == (0, "MARLIN", "fp8-dynamic")
