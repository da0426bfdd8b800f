import json
import re
from importlib.metadata import distribution

import pytest

from moepad.preflight import check, releases
from moepad.preflight.inputs import gpus
from moepad.preflight.inputs.flags import parse_command_line
from moepad.preflight.inputs.layout import Layout
from moepad.preflight.inputs.serve import read_serve
from moepad.preflight.inputs.spelling import SHORT
from moepad.shared.errors import BadInputError, UndeterminedError


def serve(text):
    return read_serve(parse_command_line(text.split()).flags, {})


@pytest.mark.parametrize(
    "text",
    [
        "--tensor-parallel-size 2 --data-parallel-size 4 --enable-expert-parallel",
        "--tensor_parallel_size=2 --data_parallel_size 4 --enable_expert_parallel",
        "-tp 2 -dp=4 -ep",
        "--tensor-parallel 2 -dp 4 --enable-expert",
        "-tp 8 -tp 2 -dp 4 --no-enable-expert-parallel -ep",
        "--port 1 -tp 2 --served-model-name a b -dp 4 -dpl 2 --seed -1 -O3 -cc.mode=0 -ep \\",
    ],
)
def test_spellings(text):
    assert serve(text).layout == Layout(2, 4, expert_parallel=True)


@pytest.mark.parametrize(
    "text",
    [
        "--moe-backend flashinfer_trtllm",
        "--moe_backend=FLASHINFER-TRTLLM",
        '--kernel-config {"moe_backend":"flashinfer_trtllm"}',
        "--kernel_config.moe_backend flashinfer_trtllm",
    ],
)
def test_backend_spellings(text):
    assert serve(text).moe_backend == "flashinfer_trtllm"


@pytest.mark.parametrize(
    "text",
    [
        "m -tp 2",
        "--model m",
        "--trust-remote-code m",
        "--max-model-len 9 m",
        "A=1 vllm serve m --served-model-name a b",
    ],
)
def test_where_the_model_may_stand(text):
    assert parse_command_line(text.split(), exists="m".__eq__).flags["model"] == "m"


@pytest.mark.needs_vllm
def test_every_flag_of_the_installed_vllm_is_read_or_ignored():
    source = distribution("vllm").locate_file("vllm/engine/arg_utils.py").read_text()
    flags = set(re.findall(r'"(--[a-z0-9-]+)"', source))
    assert len(flags) > 100
    for flag in flags - {"--config"}:
        line = parse_command_line([f"{flag}=true"])
        assert list(line.flags) == [flag[2:]] or line.ignored == (flag,)
    pairs = dict(re.findall(r'"(--[a-z-]+)",\s+"(-[a-z]+)"', source))
    assert {pairs[f"--{name}"]: name for name in SHORT.values()} == SHORT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file_yields_to_the_command_line(tmp_path, model, encoding):
    path = tmp_path / "serve.yaml"
    lines = [f"model: {model('gpt-oss-120b')}", "tensor_parallel_size: 8", "data-parallel-size: 4"]
    lines += ["enable-expert-parallel: true", "kernel-config: {moe_backend: marlin}", "port: 1"]
    path.write_text("\r\n".join(lines), encoding=encoding)
    report = check(None, f"-tp 2 --config {path}", gpu="b200", vllm="0.35.0", env={})
    assert report.result.d.layout == Layout(2, 4, expert_parallel=True)
    assert (report.to_json()["backend"], report.ignored_flags) == ("MARLIN", ("--port",))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a: [", "not valid YAML"),
        ("- a", "must map flags"),
        ("tensor-parallel-size: [2]", "not a list"),
        ("enable-lora: maybe", "true or false"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_bad_config_files(tmp_path, content, cause):
    (tmp_path / "serve.yaml").write_text(content)
    with pytest.raises(BadInputError, match=cause):
        serve(f"--config {tmp_path / 'serve.yaml'}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-tp", "-tp needs a value"),
        ("-tp 0", "positive whole number"),
        ("-tp -2", "positive whole number"),
        ("-tp two", "not 'two'"),
        ("-tp8", "needs a space"),
        ("--tp 8", "use -tp"),
        ("--tensor-paralel-size 8", "did you mean --tensor-parallel-size"),
        ("\N{EM DASH}tensor-parallel-size 8", "typographic dash"),
        ("-tp 7", "2880 does not divide into 7"),
        ("-tp 7", "does not divide into 7 shards"),
        ("-dp 7 -ep", "divides 2880"),
        ("-dp 99999", "the most is 4096"),
        ("-tp 2 --enable-eplb", "needs expert parallelism"),
        ("-tp 2 --gpus 8", "takes 2 GPUs"),
        ("--gpus 0", "--gpus must be"),
        ("--gpus 7", "no layout of 7 GPUs"),
        ("--moe-backend marlon", "not one of"),
        ("--kernel-config {", "JSON object"),
        ("--config /absent.yaml", "cannot read"),
        ("--vllm newest", "not a version"),
        ("--gpu toaster", "not one of b200"),
        ("second", "2 words belong to no flag"),
    ],
)
def test_bad_flags(model, run, flags, cause):
    code, out, err = run(model("gpt-oss-120b"), f"--gpu b200 {flags}")
    assert (code, out) == (2, "") and cause in err


def test_variables_come_from_the_environment(model, run, monkeypatch):
    def backend():
        return json.loads(run(model("qwen3-235b"), "--gpu mi300x --json")[1])["backend"]

    assert backend() == "TRITON"
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "True")
    assert backend() == "AITER"
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert backend() is None


@pytest.mark.parametrize(
    ("version", "release", "assumed"),
    [
        ("0.32.0", 32, False),
        ("v0.27", 27, False),
        ("0.25.1+empty", 25, False),
        ("0.25.0", 25, True),
        ("0.33.1.dev7+gabc", 33, True),
        ("0.1.dev1+gabc", 36, True),
        ("0.11.0", 24, True),
        ("0.99.0", 36, True),
        ("1.0.0", 36, True),
    ],
)
def test_releases(version, release, assumed):
    found, note, _ = releases.resolve_release(version)
    assert (found, note is not None) == (release, assumed)
    assert not assumed or f"assumed {releases.KNOWN[release]}" in note


@pytest.mark.needs_vllm
def test_the_release_defaults_to_the_installed_one():
    assert releases.resolve_release(None) == releases.resolve_release(distribution("vllm").version)


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        ("B200", "sm100"),
        ("h200", "sm90"),
        ("mi355", "gfx950"),
        ("AMD Instinct MI300X", "gfx942"),
        ("NVIDIA A100-SXM4-80GB", "sm80"),
        ("NVIDIA A10G", "sm80"),
        ("nvidia-l4", "sm89"),
        ("NVIDIA GeForce RTX 4090", "sm89"),
        ("RTX PRO 6000 Blackwell Server Edition", "sm120"),
        ("dgx-spark", "sm120"),
    ],
)
def test_gpu_names(name, chip):
    assert gpus.resolve_gpu(name).chip == chip


def test_gpu_detection(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "KFD_NODES", tmp_path)
    with pytest.raises(UndeterminedError, match="pass --gpu"):
        gpus.resolve_gpu(None)
    for node, version in enumerate((0, 90500)):  # The first node is the CPU.
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"a 1\ngfx_target_version {version}\n")
    assert gpus.resolve_gpu(None) == ("mi355x", "gfx950")
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho NVIDIA H100 80GB HBM3\n")
    tool.chmod(0o755)
    assert gpus.resolve_gpu(None) == ("h100", "sm90")
    tool.write_text("#!/bin/sh\necho Tesla T4\n")
    with pytest.raises(UndeterminedError, match="is not modelled"):
        gpus.resolve_gpu(None)
