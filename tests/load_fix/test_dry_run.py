"""`VLLM_MOEPAD_DRY_RUN=1`, beside the whole engines that it has to agree with."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from moepad.harness.process.groups import Group
from moepad.harness.process.host import lane_environment
from moepad.matrix.standins import cpu_server
from moepad.shared.settings import ALIGN, DISABLE, DRY_RUN, GUARD

SERVE = ("vllm.entrypoints.cli.main", "serve")
PROGRAMS = Path(__file__).parent.parent / "programs"


class Ended(NamedTuple):
    code: int
    log: str

    @property
    def said(self):
        return "\n".join(re.findall(r"moepad: dry run: (.*)", self.log))

    @property
    def verdict(self):
        [(verdict, code)] = re.findall(r"verdict: (\S+) \(exit code (\d)\)", self.said)
        assert int(code) == self.code
        return verdict


@pytest.fixture(scope="module")
def model(engines):
    return engines.checkpoint("glm-4.5", "ct-int4") if engines.real else engines.checkpoint("qwen3")


@pytest.fixture
def config_only(model, tmp_path):
    """Writes the model's config, with changes, to a folder that has no weights."""

    def write(**changes):
        config = json.loads((model / "model/config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return tmp_path

    return write


@pytest.fixture(scope="module")
def dry_run(engines):
    def run(folder, *words, launcher=SERVE, env=None):
        named = [folder] if launcher == SERVE else ["--model", folder]
        group = Group("rank_dry_run:launch", (launcher, named, words), env=env or {})
        [result] = engines.host.run(group)
        print(result.log[-6000:])
        assert not result.error
        code, forbidden = result.value
        assert forbidden == []
        return Ended(code, result.log)

    return run


@pytest.mark.parametrize(("ranks", "verdict"), [(3, "mended"), (1, "clean")])
def test_it_agrees_with_a_start_that_serves(engines, model, dry_run, ranks, verdict):
    dry = dry_run(model / "model", "-tp", ranks)
    real = engines.serve(model, ranks, dtype="bfloat16")  # the rules have no float32
    assert real.is_right or not engines.real  # whose tolerance on the CPU is float32's
    assert (dry.code, dry.verdict, real.guard["verdict"]) == (0, verdict, verdict)
    assert f"built {ranks} of {ranks} ranks" in dry.said
    assert all(fix in dry.said for fix in real.effects if fix.startswith("pad-"))


@pytest.mark.parametrize(("ranks", "words"), [(3, "pad-heads"), (2, "no MoE")])
def test_a_dense_model_is_judged_too(engines, dry_run, ranks, words):
    dry = dry_run(engines.checkpoint("llama") / "model", "-tp", ranks)
    assert dry.code == 0 and words in dry.said and (dry.verdict == "mended") == (ranks == 3)


@pytest.mark.parametrize(
    ("settings", "env", "words"),
    [
        ({"enable_lora": True, "fully_sharded_loras": True}, {}, "with --fully-sharded-loras"),
        ({}, {DISABLE: "pad-vocab"}, "1024 is not divisible by 3"),
    ],
    ids=["by the plugin", "by vLLM"],
)
def test_it_agrees_with_a_start_that_is_refused(engines, model, dry_run, settings, env, words):
    with pytest.raises(RuntimeError, match=words):
        engines.serve(model, 3, env=env, **settings)
    flags = [f"--{name.replace('_', '-')}" for name in settings]
    dry = dry_run(model / "model", "-tp", 3, *flags, env=env)
    assert (dry.code, dry.verdict) == (1, "broken") and words in dry.said
    assert ("VocabParallelEmbedding" in dry.said and "(pad-vocab)" in dry.said) == bool(env)


def test_a_script_is_checked_by_running_it(engines, config_only, tmp_path):
    """With no weights, flags from a file and a variable, and its port taken."""
    [flags] = engines.host.run(Group("rank_dry_run:flags"))
    env = lane_environment(engines.host.lane) | {DRY_RUN: "1", "HF_HUB_OFFLINE": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PROGRAMS), env.get("PYTHONPATH")]))
    env |= {} if engines.real else cpu_server.environment("nvidia", tmp_path, env)
    (tmp_path / "flags.yaml").write_text("tensor-parallel-size: 3\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        script = f'"$0" -m {" ".join(SERVE)} "$MODEL" --config flags.yaml --host 127.0.0.1 "$@"'
        done = subprocess.run(
            ["sh", "-c", script, sys.executable, f"--port={taken.getsockname()[1]}", *flags.value],
            env=env | {"MODEL": str(config_only())},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
    dry = Ended(done.returncode, done.stdout)
    assert dry.code == 0, done.stdout + done.stderr
    assert dry.verdict == "mended" and "built 3 of 3" in dry.said
    assert "CUDA context" not in dry.said


@pytest.mark.parametrize(
    ("launcher", "flags", "ranks"),
    [
        (SERVE, "-tp 2 -dp 2 --enable-expert-parallel", 4),
        (SERVE, "-tp 2 -pp 2 --nnodes 2 --node-rank 1 --master-addr 127.0.0.1 --headless", 4),
        (("vllm.entrypoints.openai.api_server",), "-tp 2", 2),
    ],
    ids=["API servers", "a headless node", "the module"],
)
def test_other_ways_to_launch(config_only, dry_run, launcher, flags, ranks):
    only_moe = config_only(first_k_dense_replace=0, mlp_only_layers=[])
    dry = dry_run(only_moe, *flags.split(), launcher=launcher, env={GUARD: "off"})
    assert dry.code == 0 and f"built {ranks} of {ranks} ranks" in dry.said


def test_a_model_that_the_rules_do_not_know_is_built_and_exits_3(config_only, dry_run):
    unknown = {"architectures": ["ArceeForCausalLM"], "model_type": "arcee", "hidden_act": "relu2"}
    dry = dry_run(config_only(**unknown))
    assert (dry.code, dry.verdict) == (3, "unknown") and "built 1 of 1" in dry.said


def test_weights_that_cannot_fit_exit_1_and_take_no_memory(config_only, dry_run):
    dry = dry_run(config_only(vocab_size=2**32))  # terabytes
    assert (dry.code, dry.verdict) == (1, "broken") and "do not fit" in dry.said


def test_a_model_may_make_streams_and_move_a_module_to_the_gpu(engines):
    [result] = engines.host.run(Group("rank_dry_run:move_a_module"))
    assert result.value == (True, "torch.bfloat16", False), result.log


def test_what_fails_only_for_want_of_a_device_is_not_called_broken(engines):
    [result] = engines.host.run(Group("rank_dry_run:what_only_a_device_can_do"))
    assert result.value == ["unknown", "broken"], result.log


def test_bad_input_exits_2_with_its_cause_and_no_traceback(config_only, dry_run):
    dry = dry_run(config_only(), "--max-model-len=99999", "--api-key=hunter2")
    assert (dry.code, dry.verdict) == (2, "bad-input") and "max_model_len" in dry.said
    assert "Traceback" not in dry.log and "hunter2" not in dry.said
    dry = dry_run(config_only(), env={ALIGN: "quick"})
    assert dry.code == 2 and ALIGN in dry.log
