"""Each of these deployments says TP8 only in the place that its test names."""

import pytest
import yaml

from moepad.preflight.fleet import read_launches

IMAGE = "vllm/vllm-openai:v0.32.0"


def compose(**service):
    return yaml.safe_dump({"services": {"llm": {"image": IMAGE, **service}}})


def sizes(result):
    code, rows = result
    assert code == 0, rows
    return [row["layout"]["tp"] for row in rows]


ONE, EIGHT = compose(command="moe.json"), compose(command="moe.json -tp 8")
BY_VARIABLE = compose(command="moe.json -tp ${TP:-1}")
BY_SHELL = {"entrypoint": ["sh", "-c", "vllm serve moe.json -tp $${TP:-1}"]}
PROJECTS = {
    "override": {"docker-compose.yml": ONE, "docker-compose.override.yml": EIGHT},
    "merged variables": {
        "compose.yaml": compose(**BY_SHELL, environment=["TP=8"]),
        "compose.override.yaml": compose(environment={"A": 1}),
    },
    "!override": {
        "compose.yaml": ONE,
        "compose.override.yaml": "services: {llm: {command: !override [moe.json, -tp, 8]}}",
    },
    "!reset": {
        "compose.yaml": compose(**BY_SHELL, environment={"TP": 2}, env_file="e"),
        "compose.override.yaml": "services: {llm: {environment: !reset {}}}",
        "e": "TP=8",
    },
    "COMPOSE_FILE": {
        "compose.yaml": ONE,
        ".env": "COMPOSE_FILE=compose.yaml:b.yml",
        "b.yml": EIGHT,
    },
    "include": {"a.yaml": "include: [d/b.yaml]", "d/b.yaml": BY_VARIABLE, "d/.env": "TP=8"},
    "long include": {
        "a.yaml": "include: [{path: [b.yaml, c.yaml], env_file: e}]",
        "b.yaml": ONE,
        "c.yaml": BY_VARIABLE,
        "e": "TP=8",
    },
    "extends": {
        "a.yaml": "services: {x: {extends: {file: d/b.yaml, service: llm}}}",
        "d/b.yaml": compose(**BY_SHELL, env_file="e"),
        "d/e": "TP=8",
        "e": "TP=2",
    },
    "drop-in": {
        "a.service": "[Service]\nEnvironment=TP=1\nExecStart=vllm serve moe.json -tp ${TP}",
        "a.service.d/big.conf": "[Service]\nEnvironment=TP=8",
    },
    "called script": {"a.sh": "./b 8", "b": "#!/bin/sh\nvllm serve moe.json -tp $1"},
    "sourced": {"a.sh": "set -a; . e; sh -c 'vllm serve moe.json -tp $TP'", "e": "TP=8"},
}


@pytest.mark.parametrize("name", PROJECTS)
def test_files_that_belong_together(project, name):
    assert sizes(project(PROJECTS[name])) == [8]


def test_an_override_that_is_named_too_is_read_once(project):
    assert sizes(project(PROJECTS["override"], "docker-compose.override.yml")) == [8]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    ["TP=8", "export TP = '8' # all\r\n", "TP: 8", 'A="x\nTP=1"\nN=8\nTP=${N}', "TP=${NO:-8}"],
)
def test_env_files(project, text, encoding):
    data = text.encode(encoding)
    assert sizes(project({"a.yaml": BY_VARIABLE, ".env": data})) == [8]
    assert sizes(project({"a.yaml": compose(**BY_SHELL, env_file="e"), "e": data})) == [8]


def test_a_broken_env_file_is_named(project):
    code, said = project({"a.yaml": BY_VARIABLE, ".env": "A=1\n\nTP='8"})
    assert code == 2 and "line 3 of .env" in said


@pytest.mark.parametrize(
    ("line", "value"),
    [
        (f"docker run --env-file e {IMAGE} m", "'$B'"),
        ("uv run --env-file e vllm serve m", "$B"),
        ("A=1 sudo vllm serve m", None),
        ("A=1 sudo -E -u llm vllm serve m", "1"),
    ],
)
def test_the_variables_that_reach_the_server(tmp_path, line, value):
    (tmp_path / "e").write_text("A='$B'")
    (tmp_path / "a.sh").write_text(line)
    [launch] = read_launches([str(tmp_path / "a.sh")], {})
    assert launch.place.env.get("A") == value


MAP = {"kind": "ConfigMap", "metadata": {"name": "c"}}
MAP["data"] = {"a.yaml": "seed: 1", "b.yaml": "tensor-parallel-size: 8"}
ITEMS = {"configMap": {"name": "c", "items": [{"key": "b.yaml", "path": "d/a.yaml"}]}}
SERVER = {"image": IMAGE, "args": ["moe.json", "-tp", "8"]}


def mounting(volume, **mount):
    container = {"image": IMAGE, "args": ["moe.json", "--config", "/etc/d/a.yaml"]}
    container["volumeMounts"] = [{"name": "v", **mount}]
    return {"containers": [container], "volumes": [{"name": "v", **volume}]}


def in_shell(script):
    return {"image": IMAGE, "command": ["sh", "-c"], "args": [script]}


WORKER = in_shell("python3 -m dynamo.vllm --is-prefill-worker --model moe.json -tp $TP")
SPECS = {
    "items": mounting(ITEMS, mountPath="/etc/"),
    "subPath": mounting(ITEMS, mountPath="/etc/d/a.yaml", subPath="d/a.yaml"),
    "projected": mounting({"projected": {"sources": [ITEMS]}}, mountPath="/etc"),
    "sidecar": {"initContainers": [in_shell("./fetch"), {**SERVER, "restartPolicy": "Always"}]},
    "dynamo": {
        "envs": [{"name": "TP", "value": "8"}],
        "services": {
            "In": {
                "componentType": "frontend",
                "extraPodSpec": {"mainContainer": {"image": IMAGE}},
            },
            "Prefill": {"extraPodSpec": {"mainContainer": WORKER}},
        },
    },
    "several nodes": {
        "leader": {
            "containers": [in_shell("x/multi-node-serving.sh leader; vllm serve moe.json -tp 8")]
        },
        "worker": {"containers": [in_shell("bash x/multi-node-serving.sh worker --a=$(LEADER)")]},
    },
}


@pytest.mark.parametrize("name", SPECS)
def test_kubernetes(project, name):
    text = yaml.safe_dump_all([MAP] * ("volumes" in SPECS[name]) + [{"spec": SPECS[name]}])
    code, rows = project({"a.yaml": text + "---\nkind: Other\nis: [=, !Ref a, 2026-13-01]"})
    assert sizes((code, rows)) == [8] and "no known vLLM has" not in rows[0]["summary"]


def test_a_model_that_is_only_in_the_container(project, model, run):
    files = {"a.yaml": compose(command="/weights/model -tp 8", volumes=["cache:/weights/model"])}
    code, said = project(files)
    assert code == 2 and "--model-path" in said
    folder = model("gemma-4")
    for pair in (f"/weights/model/={folder}", f"/weights={folder.parent}"):
        assert sizes(project(files, "--model-path", pair)) == [8]
    assert run("/weights", f"--gpu b200 --model-path /weights={folder}")[0] == 0
    for pair in ("/weights", "/weights=/absent"):
        with pytest.raises(SystemExit, match="2"):
            project(files, "--model-path", pair)
