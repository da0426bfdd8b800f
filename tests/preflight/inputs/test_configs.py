import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from moepad.preflight import check
from moepad.shared.errors import BadInputError

ON = "--gpu b200 --vllm 0.35.0"


def read(source, flags=""):
    return check(source, flags, gpu="b200", vllm="0.35.0", env={}).to_json()["model"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt-oss-120b", (2880, 2880, 128, 4, 36, "swigluoai", "mxfp4")),
        ("deepseek-v4", (7168, 3072, 384, 6, 61, "silu", "mxfp4")),
        ("deepseek-v4.1-flash", (5120, 2304, 384, 6, 40, "silu", "mxfp4")),
        ("deepseek-v3", (7168, 2048, 256, 8, 58, "silu", "fp8-block")),
        ("kimi-k3", (3584, 3072, 896, 16, 92, "situ", "mxfp4")),
        ("gemma-4", (2816, 704, 128, 8, 30, "gelu_tanh", "nvfp4")),
        ("nemotron-3-nano", (2688, 1856, 128, 6, 3, "relu2", "nvfp4")),
        ("minimax-m3", (6144, 3072, 128, 4, 3, "swigluoai_uninterleave", "nvfp4")),
        ("qwen3-235b", (4096, 1536, 128, 8, 94, "silu", "fp8-block")),
        ("llama-4", (5120, 8192, 128, 1, 24, "silu", "bf16")),
    ],
)
def test_reads_the_experts(model, name, expected):
    assert tuple(read(model(name)).values())[1:] == expected


def test_expert_dtype_decides_for_deepseek_v4(model):
    assert read(model("deepseek-v4", expert_dtype="fp8"))["format"] == "fp8-block"


def test_quantisation_beside_the_config(model):
    folder = model("nemotron-3-nano bf16")
    assert read(folder)["format"] == "bf16"
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert read(folder)["format"] == read(folder / "config.json")["format"] == "nvfp4"


@pytest.mark.parametrize(
    ("ignored", "format"),
    [
        ("re:.*mlp.experts.*", "bf16"),
        ("re:.*shared_experts.*", "nvfp4"),
        ("mtp.layers.0.mlp.experts", "nvfp4"),
        ("model.layers.94.mlp.experts", "nvfp4"),
    ],
)
def test_experts_left_unquantised(model, ignored, format):
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": [ignored]}
    assert read(model("qwen3-235b", quantization_config=config))["format"] == format


def test_hf_overrides_apply(model):
    flags = "--hf-overrides.text_config.moe_intermediate_size 768"
    assert read(model("gemma-4"), flags)["intermediate"] == 768


@pytest.mark.parametrize(
    ("name", "changes"), [("dense", {}), ("gemma-4", {"enable_moe_block": False})]
)
def test_a_dense_model_needs_no_gpu(model, run, name, changes):
    code, out, _ = run(model(name, **changes))
    assert code == 0 and "no MoE layers" in out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"])
def test_encoding_and_line_ends_make_no_difference(model, run, encoding):
    path = model("gpt-oss-120b") / "config.json"
    expected = run(path, ON)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert run(path, ON) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b'{"a": 1,\n}', "line "),
        (b"[1]", "JSON object, not a list"),
        (b"{}", "no 'hidden_size'"),
        (b'{"a": "\xff"}', "neither UTF-8 nor UTF-16"),
        (b"[" * 200_000, "JSON"),
        (b" " * (16 * 2**20 + 1), "over 16 MiB"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, run, content, cause):
    (tmp_path / "config.json").write_bytes(content)
    code, out, err = run(tmp_path, ON, "--json")
    assert (code, out) == (2, "") and cause in err


def test_missing_files(tmp_path, run):
    assert "config.json: No such file" in run(tmp_path, ON)[2]
    code, _, err = run(tmp_path / "absent", ON)
    assert code == 2 and "no such file or folder" in err


@pytest.mark.parametrize("key", ["hidden_size", "moe_intermediate_size", "num_experts"])
@pytest.mark.parametrize("value", [None, "64", -1, 1.5, True, 2**40])
def test_a_missing_or_wrong_size_is_named(model, run, key, value):
    code, _, err = run(model("qwen3-235b", **{key: value}), ON)
    assert code == 2 and key in err


@pytest.mark.parametrize(
    ("name", "changes", "flags", "cause"),
    [
        ("qwen3-235b", {"quantization_config": {"quant_method": "hqq"}}, "", "'hqq'"),
        ("gemma-4", {"quantization_config": {"quant_algo": "MXFP8"}}, "--vllm 0.24.0", "this vLLM"),
        ("dense", {"ffn_config": {"moe_num_experts": 16}}, "", "moe_num_experts"),
        ("qwen3-235b", {}, "--moe-backend deep_gemm_mega_moe", "deep_gemm_mega_moe"),
        ("qwen3-235b", {}, "-dp 2 -ep --all2all-backend moonep", "moonep"),
        ("qwen3-235b", {}, "-dp 180 -ep", "128 experts are too few"),
        ("qwen3-235b bf16", {}, "-q torchao", "--quantization torchao"),
        ("kimi-k3", {}, "--vllm 0.26.0 -tp 8 -pp 2", "only from 0.27.1"),
    ],
)
def test_what_is_not_modelled_gets_no_clean_bill(model, run, name, changes, flags, cause):
    folder = model(name, **changes)
    code, out, _ = run(folder, f"{ON} {flags}")
    assert code == 3 and "cannot tell" in out and cause in " ".join(out.split())
    assert json.loads(run(folder, f"{ON} {flags} --json")[1])["verdict"] == "not-modelled"


def test_an_unknown_model_type_says_what_was_assumed(model, run):
    code, out, _ = run(
        model("qwen3-235b", model_type="novel_moe", architectures=["Novel"]), f"{ON} -tp 4"
    )
    assert code == 3 and "'novel_moe' is not known" in out


@pytest.mark.parametrize("key", ["model_type", "hidden_size", "quantization_config"])
def test_config_text_cannot_inject_markup(model, run, key):
    text = "\x1b[2J\x9b31m\r\n| a |\u202e`<b>\ud800"
    value = {"quant_method": text} if key == "quantization_config" else text
    _, out, err = run(model("qwen3-235b", **{key: value}), ON)
    assert "?2j" in (out + err).lower()
    assert not set(out + err) & set("\x1b\x9b\r|\u202e`<\ud800")


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 4096) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=3,
)


def slots(table):
    for key, value in table.items():
        yield table, key
        if isinstance(value, dict):
            yield from slots(value)


@settings(
    max_examples=400,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_any_value_anywhere_gives_a_report_or_a_message(model, data):
    names = ("kimi-k3", "minimax-m3", "nemotron-3-nano", "deepseek-v4.1-flash", "gemma-4 ct-nvfp4")
    path = model(data.draw(st.sampled_from((*names, "gpt-oss-120b quark-w4a4")))) / "config.json"
    config = json.loads(path.read_text())
    places = list(slots(config))
    table, key = places[data.draw(st.integers(0, len(places) - 1))]
    table[key] = data.draw(JUNK)
    path.write_text(json.dumps(config))
    with suppress(BadInputError):
        report = check(path, "-tp 4 --moe-backend aiter", gpu="mi355x", vllm="0.32.0", env={})
        assert json.loads(json.dumps(report.to_json(), allow_nan=False))["schema"] == 1
