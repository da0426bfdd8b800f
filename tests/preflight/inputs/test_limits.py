"""Input past a limit, keys, missing libraries, and the forms of --gpu and --vllm."""

import json
import resource
import subprocess
import sys

import pytest

from moepad.cli import check
from moepad.cli.main import main

IMAGE = "vllm/vllm-openai:v0.32.0"
POD = f"kind: Pod\nspec:\n containers:\n - image: {IMAGE}\n   "
CHAIN = "kind: x\na0: &a0 {k: v}\n"
KEY = "sk-0123456789"
TOO_MUCH = {
    "doubling": ({"a.sh": "A=x\n" + "A=$A$A\n" * 32}, "128 KiB"),
    "doubling array": ({"a.sh": "A=(x)\n" + 'A+=("${A[@]}")\n' * 32}, "128 KiB"),
    "doubling in a pod": (
        {"a.yaml": POD + "env: [" + "{name: A, value: x$(A)$(A)}," * 32 + "]"},
        "128 KiB",
    ),
    "doubling in .env": ({"a.yaml": "services: {a: {}}", ".env": "A=$A$A\n" * 32}, "128 KiB"),
    "calls itself": ({"a.sh": "./a.sh\n" * 30}, "itself"),
    "sources itself": ({"a.sh": ". ./a.sh\n" * 30}, "itself"),
    "function": ({"a.sh": "f() { f; f; }; f"}, "itself"),
    "includes itself": ({"a.yaml": "include: [a.yaml, a.yaml]"}, "itself"),
    "loops": ({"a.sh": "for a in 1 2 3 4; do " * 20 + ":" + "; done" * 20}, "100,000 steps"),
    "servers": ({"a.sh": "vllm serve m\n" * 5001}, "5,000 servers"),
    "blank lines": ({"a.service": "[Service]" + "\n" * 200_000}, "20,000 lines"),
    "15 MB": ({"a.sh": "echo " + "x " * 7_500_000}, "1 MiB"),
    "aliases": (
        {"a.yaml": CHAIN + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(3000))},
        "500,000 values",
    ),
    "merges": (
        {
            "a.yaml": CHAIN
            + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
        },
        "500,000 values",
    ),
    "own alias": ({"a.yaml": "kind: &a [*a]"}, "500,000 values"),
}


def capped(*words, folder=None):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))

    command = [sys.executable, "-m", "moepad", *words]
    return subprocess.run(command, cwd=folder, preexec_fn=cap, capture_output=True, text=True)


@pytest.mark.parametrize("name", TOO_MUCH)
def test_input_past_a_limit_is_refused_within_2_gb(tmp_path, name):
    files, limit = TOO_MUCH[name]
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    done = capped("check", "--gpu=b200", "--from", next(iter(files)), folder=tmp_path)
    assert done.returncode == 2 and limit in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize("command", ["report", "check --from"])
def test_a_file_without_an_end(command):
    done = capped(*command.split(), "/dev/zero")
    assert done.returncode == 2 and "16 MiB" in done.stderr


@pytest.mark.parametrize("state", ["missing", "old"])
def test_without_a_fit_tree_sitter(project, monkeypatch, state):
    def refuse(_):
        raise ValueError("Incompatible Language version 15")

    if state == "old":
        monkeypatch.setattr("tree_sitter.Language", refuse)
    else:
        monkeypatch.setitem(sys.modules, "tree_sitter", None)
    code, [row] = project({"a.sh": "vllm serve moe.json"})
    assert code == 3 and "pip install 'tree-sitter>=0.25'" in row["not_modelled"]
    assert main(["check", "--gpu=b200", "vllm", "serve", "moe.json"]) == 0


@pytest.mark.parametrize("flags", ["--gpu h200 --gpu b200", "--vllm 0.35.0 --gpu b200"])
def test_repeated_flags_keep_the_fields_at_the_top(model, run, flags):
    def report(words):
        return json.loads(run(model("qwen3-235b"), f"{words} --vllm 0.32.0 --json")[1])

    several = report(flags)
    assert len(several.pop("deployments")) == 2 and several == report("--gpu b200")


def test_a_gpu_with_its_memory_is_one_gpu(model, run, monkeypatch):
    asked, judge = [], check.judge
    monkeypatch.setattr(check, "judge", lambda *args: asked.append(args[1]) or judge(*args))
    assert run(model("gemma-4"), "--gpu", "NVIDIA B200, 183359 MiB,h200")[0] == 0
    assert asked == ["NVIDIA B200, 183359 MiB", "h200"]
