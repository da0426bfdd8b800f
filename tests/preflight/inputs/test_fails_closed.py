"""What may start a server and was not understood never passes."""

import pytest
import yaml

IMAGE = "vllm/vllm-openai:v0.32.0"
SOUND = "vllm serve moe.json &\n"
DRY_RUN = "VLLM_MOEPAD_DRY_RUN=1"


def resource(kind, **spec):
    return "---\n" + yaml.safe_dump({"kind": kind, "metadata": {"name": "x"}, "spec": spec})


def pod(**container):
    return resource("Pod", containers=[container])


@pytest.mark.parametrize(
    "line",
    [
        "./absent.sh",
        "bash absent.sh 8",
        "nohup sudo -E ./absent",
        "source absent.env",
        "start-llm",
        "./bin/install --big",
        "$LAUNCH moe.json",
        "python3 launch.py",
        "ssh gpu7 'vllm serve moe.json -tp 8'",
        "ssh gpu7 start",
        "srun -N1 vllm serve moe.json -tp 8",
        "sbatch job",
        "singularity exec a.sif vllm serve moe.json",
        "tmux new -d 'vllm serve moe.json'",
        "docker exec box vllm serve moe.json",
        "docker compose up",
        "docker run team/llm:4 --model moe.json -tp 8",
        "docker run --gpus all team/llm:4",
        "uv --quiet run vllm serve moe.json",
        "conda run -n test vllm serve moe.json",
        "timeout 9 ssh gpu7 start",
        'eval "$START"',
    ],
)
def test_a_command_gets_a_row_with_its_line(project, line):
    code, [sound, row] = project({"up.sh": SOUND + line})
    assert (code, sound["layout"]["tp"]) == (3, 1)
    assert (row["name"], row["verdict"]) == ("up.sh line 2", "not-modelled")
    assert "may start a server" in row["not_modelled"] and DRY_RUN in row["not_modelled"]


@pytest.mark.parametrize(
    "text",
    [
        pod(image=IMAGE, command=["/start"]),
        pod(image=IMAGE, command=["sh", "-c", "sleep 1; hf download m && /srv/go.sh"]),
        pod(image=IMAGE),
        pod(image="team/llm:4", args=["moe.json", "-tp", "8"]),
        pod(image="team/llm:4", env=[{"name": "TENSOR_PARALLEL_SIZE", "value": "8"}]),
        pod(image="team/llm:4", resources={"limits": {"nvidia.com/gpu": 8}}),
        resource("Any", parallelism={"data": 8}, containers=[{"image": IMAGE, "args": ["m"]}]),
        resource("Any", worker={"tensorParallelSize": 8}),
        resource("Any", engine="VLLM"),
        resource("Any", config="engine:\n  tensor_parallel_size: 8"),
        resource("InferenceService", predictor={"model": {"storageUri": "pvc://m"}}),
        "---\nkind: ConfigMap\ndata: {go.sh: vllm serve moe.json}",
        "---\n- hosts: all\n  tasks: [{shell: vllm serve moe.json}]",
    ],
    ids=lambda _: "",
)
def test_a_manifest_gets_a_row(project, text):
    code, [sound, row] = project({"all.yaml": pod(image=IMAGE, args=["moe.json"]) + text})
    assert (code, sound["layout"]["tp"], row["verdict"]) == (3, 1, "not-modelled")
    assert DRY_RUN in row["not_modelled"]


@pytest.mark.parametrize(
    "files",
    [
        {"Dockerfile": f"FROM {IMAGE}\nENV TP=8\nCMD vllm serve moe.json -tp ${{TP:-1}}"},
        {"a.service": "[Service]\nExecStart=/opt/llm/start.sh"},
        {"up.sh": "echo 'vllm serve moe.json' | bash"},
        {"up.sh": "bash <<EOF\nvllm serve moe.json\nEOF"},
        {"up.sh": "echo vllm > b.sh; sh b.sh", "b.sh": SOUND},
        {"up.sh": "sed -i s/1/8/ c.yaml; vllm serve moe.json --config c.yaml", "c.yaml": "seed: 1"},
        {"up.sh": "./b.sh; vllm serve moe.json --config c", "b.sh": "date > c", "c": "seed: 1"},
        {"up.sh": f"docker run --entrypoint sh {IMAGE} b.sh", "b.sh": SOUND},
    ],
    ids=lambda _: "",
)
def test_a_file_that_is_not_what_will_run(project, files):
    code, [row] = project(files)
    assert code == 3 and DRY_RUN in row["not_modelled"]


@pytest.mark.parametrize(
    "before",
    [
        "TP=$1",
        "TP=${2:-1}",
        "export $(xargs < sizes)",
        "source absent",
        "[ -e big ] && TP=8",
        "f() { [ -e big ] && local TP; TP=8; }; f",
        "TP=$SLURM_GPUS_ON_NODE",
        "TP=${LWS_GROUP_SIZE:-1}",
        "(( TP = 2#1000 ))",
        "f() { TP=8; }; while sleep 1; do f; done",
        "while getopts t: o; do TP=$OPTARG; done",
        "if [ -e big ]; then B=1; fi; TP=${B:+8}",
    ],
)
def test_a_default_never_stands_for_what_is_not_known(project, before):
    code, said = project({"up.sh": before + '\nvllm serve moe.json -tp "${TP:-1}"'})
    assert code == 3 and "cannot resolve ${TP}" in str(said) and DRY_RUN in str(said)


def test_what_starts_no_server_gets_no_row(project):
    script = """#!/usr/bin/env bash
set -euo pipefail
cd "$(dirname "$0")"
eval "$(conda shell.bash hook)"; conda activate llm; source .venv/bin/activate
trap 'pkill -f "vllm serve"' EXIT
command -v vllm > /dev/null || pip install vllm
GPUS=16; sudo mkdir -p logs; nvidia-smi | tee logs/gpus
docker run -d redis:7
if (( GPUS > 8 )); then TP=$((GPUS / 2)); else TP=$GPUS; fi
PID=$(nohup env -u A nice -n 5 vllm serve moe.json -tp $TP --port $PORT > logs/out 2>&1 & echo $!)
until curl -s localhost:8000/health; do sleep 1; done
"""
    others = pod(image="nginx", command=["/entry.sh"]) + resource("Job", parallelism=2)
    others += pod(image="lmsysorg/sglang", args=["--tensor-parallel-size", "8"])
    others += resource("Service", selector={"tensor-parallel": "8"})
    code, rows = project({"up.sh": script, "rest.yaml": others}, "rest.yaml")
    assert (code, len(rows), rows[0]["layout"]["tp"]) == (0, 2, 8)
    assert (rows[1]["name"], rows[1]["verdict"]) == ("rest.yaml", "no-server")
