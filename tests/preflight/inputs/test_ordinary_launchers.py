"""Launchers as people write them: sourced files, injected variables and harmless commands."""

import pytest
import yaml

SERVE = 'vllm serve moe.json -tp "$TP"'


def sizes(found):
    code, rows = found
    assert code == 0, rows
    return [row["layout"]["tp"] for row in rows]


@pytest.mark.parametrize(
    "lines",
    [
        'source "$(dirname "$0")/lib.sh"',
        '. "$(dirname -- "${BASH_SOURCE[0]}")/../my bin/lib.sh"',
        'HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" >/dev/null 2>&1 && pwd)"\n. "$HERE/lib.sh"',
        'HERE=$(dirname "$(readlink -f "$0")"); source "$HERE/lib.sh"',
        'HERE=`dirname "$0"`; source "$HERE/lib.sh"',
        'source "${0%/*}/lib.sh"',
        'source "${BASH_SOURCE%/*}/more/outer.sh"',
    ],
)
def test_a_file_that_is_sourced_beside_the_script(project, lines):
    files = {
        "my bin/up.sh": f"#!/bin/bash\n{lines}\n{SERVE}",
        "my bin/lib.sh": "TP=8",
        "my bin/more/outer.sh": 'source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"',
        "my bin/more/lib.sh": "TP=8",
        "lib.sh": "TP=1",
    }
    assert sizes(project(files)) == [8]


@pytest.mark.parametrize(
    "line",
    [
        "if (( 10#$PORT > 65535 )); then exit 2; fi",
        "if (( 16#ff > $[ PORT + 1 ] )); then exit 2; fi",
        "TP=$(( 10#$TP ))",
        "NAME=${HOST,,}; TAG=${NAME@Q}; echo ${!VLLM_*} ${#NAME}",
        'until curl -s localhost; do echo "TP is $TP"; done',
        "case $HOST in a) echo TP;; *) PORT=1;; esac",
        'warm() { local TP=1; echo "$TP"; }; warm',
        "find /tmp/scratch -name '*.old' -delete",
        "find /tmp/scratch -name '*.old' -exec rm {} +",
        "pgrep -f old | xargs -r kill",
        'python3 -c "import ray"',
        "python3 -c 'import vllm; print(vllm.__version__)'",
        "lscpu; sha256sum moe.json; ibstat",
    ],
)
def test_a_line_spoils_only_what_it_can_change(project, line):
    assert sizes(project({"up.sh": f"TP=8\n{line}\n{SERVE}"})) == [8]


@pytest.mark.parametrize(
    "line",
    [
        "find . -name '*.sh' -exec bash {} +",
        "python3 -c 'import os; os.system(\"./go\"); print()'",
        "python3 -c 'from vllm import LLM; print(LLM(\"m\"))'",
        "(( 2#1 + $(./go) ))",
        "ls | xargs -r ./go",
    ],
)
def test_what_only_looks_harmless_is_not_passed_over(project, line):
    assert project({"up.sh": f"vllm serve moe.json\n{line}"})[0] == 3


def group(word, template="workerTemplate", **size):
    container = {"image": "vllm/vllm-openai:v0.32.0", "command": ["sh", "-c"]}
    container["args"] = [f"vllm serve moe.json -tp {word}"]
    templates = {template: {"spec": {"containers": [container]}}, **size}
    return yaml.safe_dump({"kind": "LeaderWorkerSet", "spec": {"leaderWorkerTemplate": templates}})


@pytest.mark.parametrize(
    ("text", "tp"),
    [
        (group("${LWS_GROUP_SIZE:-1}", size=8), 8),
        (group("$((LWS_GROUP_SIZE * 4))", size=2), 8),
        (group("$(LWS_GROUP_SIZE)", size=4), 4),
        (group("$LWS_GROUP_SIZE"), 1),
        (group("$((LWS_WORKER_INDEX + 2))", "leaderTemplate", size=2), 2),
    ],
    ids=lambda _: "",
)
def test_the_variables_that_leader_worker_set_injects(project, text, tp):
    assert sizes(project({"a.yaml": text})) == [tp]


def test_one_whose_value_differs_between_pods_is_not_taken_as_unset(project):
    code, [row] = project({"a.yaml": group("${LWS_WORKER_INDEX:-1}", size=2)})
    assert code == 3 and "cannot resolve ${LWS_WORKER_INDEX}" in row["not_modelled"]


@pytest.mark.parametrize(
    ("image", "servers"),
    [
        ("proxy.example/vllm/vllm-openai:v0.32.0", 2),
        ("registry.example:5000/hub-proxy/vllm/vllm-openai:v0.32.0", 2),
        ("registry.example/vllm/vllm-router:v1", 1),
    ],
)
def test_an_image_behind_a_registry_proxy(project, image, servers):
    script = f"vllm serve moe.json &\ndocker run {image} moe.json"
    assert len(sizes(project({"up.sh": script}))) == servers


def test_variables_that_were_not_read_leave_it_open(project):
    container = {"image": "vllm/vllm-openai:v0.32.0", "args": ["moe.json"]}
    container["envFrom"] = [{"configMapRef": {"name": "settings"}}]
    pod = yaml.safe_dump({"kind": "Pod", "spec": {"containers": [container]}})
    code, [row] = project({"a.yaml": pod})
    assert code == 3 and "'settings' is not here" in row["not_modelled"]
    settings = "---\nkind: ConfigMap\nmetadata: {name: settings}\ndata: {A: b}"
    assert sizes(project({"a.yaml": pod + settings})) == [1]
