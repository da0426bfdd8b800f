"""No output quotes an argument that is not ours to read."""

import subprocess
import sys

import pytest

from moepad.shared.text import without_credentials

KEY = "s3cr0123456789"
POD = "kind: Pod\nspec:\n  containers:\n  - image: vllm/vllm-openai:v0.32.0\n    "


@pytest.mark.parametrize(
    "text",
    [
        f"python fetch.py --token {KEY}",
        f"wandb login {KEY}",
        f"mysql -p{KEY}",
        KEY,
        f"sudo --odd {KEY}",
        f"K={KEY}; ./absent.sh $K",
        f"ssh a 'VLLM_API_KEY={KEY} vllm serve m --api-key \"{KEY}\" {KEY}'",
        f"vllm serve moe.json --api-key {KEY}",
        f"vllm serve moe.json --a-new-flag {KEY} {KEY}",
        f"vllm serve moe.json --api-key=first {KEY}",
        f"vllm serve --api-key first {KEY}",
        f"vllm serve moe.json --api_key -{KEY}",
        f"vllm serve moe.json \N{EM DASH}api-key={KEY}",
        f"vllm serve moe.json '--api-key={KEY} -tp 8'",
        f"vllm serve moe.json '--api-key {KEY}'",
        f"vllm serve 'moe.json --api-key {KEY}'",
        f"vllm serve moe.json -tp $(vault read {KEY})",
        f"vllm serve moe.json -tp ${{A/{KEY}/b}}",
        f"vllm serve https://me:{KEY}@models.example/moe",
        f"vllm serve 's3://bucket/moe?signature={KEY}'",
        f'vllm serve moe.json --hf-overrides \'{{"token": "{KEY}"\'',
        f"vllm serve moe.json --speculative-config '{{token: {KEY}}}'",
        f"docker run --new-switch -e HF={KEY} -e $NAME={KEY} vllm/vllm-openai moe.json",
        POD + f"command: [/start, --anything, {KEY}]",
        POD + f"command: [sh, -c, 'wandb login {KEY}']",
        POD + f"command: ['wandb login {KEY}']",
        POD + f"args: [*{KEY}]",
        POD + f"args: [!!int {KEY}]",
        f'[Service]\nExecStart=vllm serve --api-key {KEY} "m',
        f"[Service]\nExecStartPre=/opt/login {KEY}",
        f"kind: Any\nparallelism: {{apiKey: {KEY}}}",
        f"kind: Any\nrun: vllm serve m --api-key {KEY}",
        f"FROM me:{KEY}@registry.example/vllm",
    ],
    ids=lambda _: "",
)
def test_no_secret_is_echoed_from_a_file(project, text):
    _, said = project({"a": text})
    assert said and KEY not in str(said)


@pytest.mark.parametrize(
    ("text", "name", "words"),
    [
        (f"date\nwandb login {KEY}", "a line 2", "`wandb` may start"),
        (POD + f"command: [python3, fetch.py, {KEY}]", "a", "`python3` on line 4 may start"),
        (f"[Service]\nUser=a\nExecStart=/opt/go {KEY}", "a", "`/opt/go` on line 3 may start"),
        ("date\n\nsource lib.sh", "a line 3", "`wandb` may start"),
    ],
    ids=["a script", "a pod", "a unit", "a sourced file"],
)
def test_the_file_the_line_and_the_program_are_named(project, text, name, words):
    code, [row] = project({"a": text, "lib.sh": f"wandb login {KEY}"})
    assert (code, row["name"]) == (3, name) and words in row["not_modelled"]


@pytest.mark.parametrize(
    "words",
    [
        "check --from a --anything=",
        "status --anything ",
        "report a --anything ",
        "verify --list --anything ",
        "explain a ",
        "--anything=",
    ],
)
def test_no_secret_is_echoed_from_the_command_line(words):
    command = [sys.executable, "-m", "moepad", *(words + KEY).split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and KEY not in done.stdout + done.stderr


def test_what_follows_a_list_of_keys_is_still_read(project):
    assert project({"a": "vllm serve --api-key a b moe.json -tp 8"})[1][0]["layout"]["tp"] == 8
    code, [row] = project({"a": "vllm serve moe.json --api-key $K $MORE"})
    assert code == 3 and "cannot resolve ${MORE}" in row["not_modelled"]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see https://me:a/b@c@host/x now", "see https://(hidden)@host/x now"),
        ("https://host/x?key=a", "https://host/x?(hidden)"),
        ("https://me:a?b@host/x", "https://(hidden)"),
        ("me:a@host:8000", "(hidden)@host:8000"),
        ("host:5000/vllm:v1@sha256:ab me@host https://host/x", None),
    ],
)
def test_an_address_keeps_all_but_its_credentials(text, shown):
    assert without_credentials(text) == (shown or text)
