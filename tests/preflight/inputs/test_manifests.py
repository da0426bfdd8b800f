"""`check --from`, and whole commands that are pasted."""

import io
import json
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from moepad.cli.main import main
from moepad.preflight.fleet import check_all
from moepad.preflight.inputs.manifests import read_manifest
from moepad.preflight.inputs.place import Place
from moepad.shared.errors import CommandError

MODELS = Path(__file__).parents[1] / "models"
GEMMA, OSS = MODELS / "gemma-4.json", MODELS / "gpt-oss-120b.json"
IMAGE = "vllm/vllm-openai:v0.32.0"


def pod(container, name="chat", selector="NVIDIA-B200", **more):
    spec = {"nodeSelector": {"nvidia.com/gpu.product": selector}, **more}
    spec["containers"] = [{"name": "proxy", "image": "envoy"}, {"image": IMAGE, **container}]
    table = {"kind": "Deployment", "metadata": {"name": name}, "spec": {"template": {"spec": spec}}}
    return "---\napiVersion: apps/v1\n" + yaml.safe_dump(table)


@pytest.fixture
def read(tmp_path, capsys):
    def ask(text, *flags, name="file"):
        (tmp_path / name).write_text(text)
        code = main(["check", "--from", str(tmp_path / name), "--json", *flags])
        out, err = capsys.readouterr()
        return code, json.loads(out)["deployments"] if out else err

    return ask


def facts(row):
    errors = [f["id"] for f in row["findings"] if f["id"] != "reload-padding"]
    return row["gpu"], row["vllm"], row["layout"]["tp"], errors[0]


SETTINGS = """---
kind: ConfigMap
metadata: {name: settings}
data: {TP: '8', serve.yaml: 'tensor-parallel-size: 8'}
"""
MOUNT = {"volumeMounts": [{"name": "v", "mountPath": "/etc/vllm"}]}
VOLUME = {"volumes": [{"name": "v", "configMap": {"name": "settings"}}]}
KUBERNETES = [
    pod({"args": ["--model", str(GEMMA), "--tensor-parallel-size", 8]}),
    pod({"args": [str(GEMMA), "-tp", "$(TP)"], "env": [{"name": "TP", "value": "8"}]}),
    pod({"command": ["sh", "-c"], "args": [f"ulimit -n 9\nexec vllm serve {GEMMA} \\\n -tp 8"]}),
    pod({"command": ["bash", "-ec", f"vllm serve {GEMMA} -tp $TP"],
         "envFrom": [{"configMapRef": {"name": "settings"}}]}) + SETTINGS,
    pod({"args": [str(GEMMA), "--config", "/etc/vllm/serve.yaml"], **MOUNT}, **VOLUME) + SETTINGS,
]  # fmt: skip
SCRIPTS = [
    f'TP=8\ndocker run --gpus all --rm -it -p 1:1 \\\n  {IMAGE} {GEMMA} -tp "$TP" > log 2>&1 &',
    f"docker run -v {MODELS}:/models:ro --entrypoint vllm {IMAGE} serve /models/gemma-4.json -tp 8",
    f'ARGS=(-tp 8)\nARGS+=(--port "$PORT")\n'
    f'uv run --with vllm==0.32.0 vllm serve {GEMMA} "${{ARGS[@]}}"',
    f'go() {{ docker run {IMAGE} "$1" $2; }}\n# vllm serve other\necho vllm serve other\n'
    f'go {GEMMA} "-tp ${{TP:-8}}"',
    f"cd {MODELS} && docker run {IMAGE} gemma-4.json 2>/dev/null -tp 8",
]


def test_two_config_maps_of_one_name_settle_nothing(read):
    code, error = read(KUBERNETES[3] + SETTINGS.replace("'8'", "'1'"))
    assert code == 3 and "cannot resolve ${TP}" in str(error)


@pytest.mark.parametrize("text", KUBERNETES, ids=lambda _: "")
def test_kubernetes(read, text):
    assert list(map(facts, read(text)[1])) == [("b200", "0.32.0", 8, "split-quant-group")]


@pytest.mark.parametrize("text", SCRIPTS, ids=lambda _: "")
def test_shell(read, text):
    assert list(map(facts, read(text, "--gpu=b200")[1])) == [
        ("b200", "0.32.0", 8, "split-quant-group")
    ]


def test_compose_and_systemd(read, tmp_path):
    (tmp_path / ".env").write_text("TP=8\nVLLM_ROCM_USE_AITER='1'")
    compose = f"""
x-base: &base {{image: "vllm/vllm-openai-rocm:${{TAG:-v0.32.0}}"}}
services:
  db: {{image: postgres}}
  llm: {{<<: *base, environment: [VLLM_ROCM_USE_AITER], command: "{OSS} -tp $TP"}}
"""
    unit = f"""[Service]
EnvironmentFile=-{tmp_path}/.env
Environment="MORE=--port 1" TP=2
ExecStart=/opt/venv/bin/python -m vllm.entrypoints.openai.api_server --model {OSS} \\
    -tp ${{TP}} $MORE
"""
    for text, flags in ((compose, ()), (unit, ("--vllm=0.32.0",))):
        rows = read(text, "--gpu=mi355x", *flags)[1]
        assert list(map(facts, rows)) == [("mi355x", "0.32.0", 8, "aiter-intermediate-pad")]


@pytest.mark.parametrize(
    "line",
    [
        f"docker run --gpus 8 -e VLLM_ROCM_USE_AITER=1 {IMAGE} {OSS} -tp 8",
        f"export VLLM_ROCM_USE_AITER=1 && exec /opt/bin/vllm serve {OSS} -tp 8",
        f"env VLLM_ROCM_USE_AITER=1 python3 -m vllm.entrypoints.openai.api_server --model {OSS} "
        "-tp 8",
        f"VLLM_ROCM_USE_AITER=1 uv run vllm serve {OSS} -tp 8 > log",
    ],
    ids=["docker", "export", "python", "uv"],
)
def test_pasted_commands(capsys, line):
    for words in (line.split(), [line]):
        assert main(["check", "--gpu=mi355x", "--vllm=0.32.0", *words, "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        assert facts(found) == ("mi355x", "0.32.0", 8, "aiter-intermediate-pad")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"vllm serve {GEMMA} -tp $NO_SUCH", "NO_SUCH"),
        (f"vllm serve {GEMMA} --trust-remote-code $NO_SUCH", "NO_SUCH"),
        (f'vllm serve {GEMMA} "$@"', "${@}"),
        (f"TP=1\nif [ -f big ]; then TP=8; fi\nvllm serve {GEMMA} -tp $TP", "${TP}"),
        (f"TP=1\n[ -f big ] && TP=8\nvllm serve {GEMMA} -tp $TP", "${TP}"),
        (f"vllm serve {GEMMA} -tp $(touch MARK)", "$(touch)"),
        (f"export VLLM_ROCM_USE_AITER=$(touch MARK)\nvllm serve {GEMMA}", "VLLM_ROCM_USE_AITER"),
        (pod({"args": [str(GEMMA), "-tp", "$(GPUS)"]}), "$(GPUS)"),
        ("if true; then\nvllm serve m", "cannot parse"),
    ],
    ids=lambda _: "",
)
def test_what_cannot_be_resolved_is_named_and_nothing_is_run(
    read, tmp_path, monkeypatch, text, cause
):
    monkeypatch.chdir(tmp_path)
    code, err = read(text, "--gpu=b200")
    assert code == 3 and cause in str(err)
    assert not (tmp_path / "MARK").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [("kind: Service", "found no `vllm serve`"), ("kind: " + "[" * 100_000, "is not valid YAML")],
    ids=lambda _: "",
)
def test_a_file_that_is_no_deployment_is_bad_input(read, text, cause):
    code, err = read(text, "--gpu=b200")
    assert code == 2 and cause in err


def test_a_loop_is_several_deployments(read):
    rows = read(f"for tp in 2 8; do vllm serve {GEMMA} -tp $tp; done", "--gpu=b200")[1]
    assert [row["layout"]["tp"] for row in rows] == [2, 8]


@pytest.mark.parametrize(
    ("image", "release", "assumed"),
    [
        ("host:5000/vllm/vllm-openai:v0.26.0-cu129@sha256:ab", "0.26.0", False),
        ("rocm/vllm:rocm7.1_vllm_0.28.0_20260801", "0.28.0", False),
        ("vllm/vllm-openai:latest", "0.36.0", True),
        ("team/chat:0.26.0", "0.36.0", True),
    ],
)
def test_the_release_comes_from_the_tag(read, image, release, assumed):
    [row] = read(pod({"image": image, "command": ["vllm", "serve", str(GEMMA)]}))[1]
    assert (row["vllm"], row["release_assumed"]) == (release, assumed)


def test_200_deployments_from_stdin_give_one_table_and_the_worst_code(monkeypatch, capsys):
    off = [{"name": "VLLM_MOEPAD_DISABLE", "value": "all"}]
    pods = [pod({"args": [str(GEMMA), "-tp", 2 ** (n % 4)]}, f"m{n}") for n in range(197)]
    pods += [pod({"args": [str(GEMMA), "-tp", 8], "env": off}), pod({"args": ["/absent"]})]
    pods += [pod({"args": [str(GEMMA)]}, selector="Tesla-T4")]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("".join(pods).encode())))
    assert main(["check", "--from", "-"]) == 1
    assert "1 broken, 1 bad-input, 1 not-modelled" in capsys.readouterr().out


PIECES = [
    *"\"'`$(){}[];&|<>=#\\\n ",
    *("vllm serve ", "docker run ", "-tp ", "for x in ", "do ", "done", "if ", "sh -c ", "f() "),
    *("kind: ", "services: ", "containers: ", "[Service]\nExecStart=", "${A:-"),
]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_no_text_gives_a_traceback_or_a_verdict(text):
    try:
        launches = read_manifest(text.encode(), "file", Place())
    except CommandError:
        return
    assert all(row.error for row in check_all(launches, ["b200"]))
