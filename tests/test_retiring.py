"""Carries out docs/developing.md's steps for each fix, on a copy, and then uses that copy."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from moepad.shared.registry import FIX_IDS, file_stem
from moepad.shared.settings import DISABLE

ROOT = Path(__file__).parent.parent
MODELS = ROOT / "tests/preflight/models"
# For each fix, a deployment that it mends.
DEPLOYMENTS = {
    "finalize-width": "gpt-oss-120b --gpu b200 --vllm 0.32.0 -dp 8 -ep",
    "aiter-intermediate-pad": "gpt-oss-120b --gpu mi355x --vllm 0.32.0 --moe-backend aiter",
    "reload-padding": "gpt-oss-120b --gpu b200 --vllm 0.32.0",
    "split-quant-group": "deepseek-v4.1-flash --gpu b200 --vllm 0.35.0 -tp 16",
    "gate-up-padding": "gemma-4 --gpu b200 --vllm 0.25.1 -tp 2",
    "lora-slice": "gpt-oss-120b --gpu h100 --vllm 0.32.0 -tp 2 --enable-lora",
    "int4-w13-scales": "qwen3-235b --gpu b200 --vllm 0.32.0 -tp 4 -dp 3",
    "align-shards": "qwen3-235b --gpu h100 --vllm 0.32.0 -dp 5",
    "pad-dense": "deepseek-v3 --gpu h100 --vllm 0.32.0 -tp 32",
    "pad-vocab": "deepseek-v4 --gpu b200 --vllm 0.32.0 -tp 3",
    "pad-heads": "qwen3-235b --gpu b200 --vllm 0.32.0 -tp 3",
    "pad-mamba-heads": "nemotron-3-nano --gpu b200 --vllm 0.32.0 -tp 16",
    "replicate-vision": "glm-4.5v --gpu h100 --vllm 0.32.0 -tp 8",
    "pad-experts": "qwen3-235b --gpu h200 --vllm 0.32.0 -dp 3 -ep",
    "latent-moe-tail": "kimi-k3 --gpu b200 --vllm 0.32.0 -tp 12",
    "aiter-all-reduce": "qwen3-235b --gpu mi355x --vllm 0.32.0 -tp 3 VLLM_ROCM_USE_AITER=1",
    "sequence-parallel-row": "deepseek-v3 --gpu h200 --vllm 0.32.0 -tp 4 -dp 2 -ep --enforce-eager",
    "gpt-oss-reload": "gpt-oss-120b --gpu h100 --vllm 0.32.0",
    "lora-reload": "qwen3-235b --gpu h200 --vllm 0.32.0 -tp 4 --enable-lora",
    "pipeline-partial-sums": "deepseek-v3 --gpu h200 --vllm 0.32.0 -tp 8 -pp 2 "
    '--hf-overrides {"architectures":["DeepseekV32ForCausalLM"]}',
    "converted-shards": "qwen3-235b --gpu h200 --vllm 0.32.0 -dp 8 -ep --load-format sharded_state",
}
GPTQ = (
    "--hf-overrides",
    json.dumps({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}),
)
REFERENCE = """
from tools.pages import fix_index, rule_tables
print(*fix_index.lines(), *rule_tables.lines())
"""


def retire(fix_ids, copy):
    ignore = shutil.ignore_patterns(".*", "build", "dist", "reports", "__pycache__")
    shutil.copytree(ROOT, copy, ignore=ignore, symlinks=True)
    files = [f"*{file_stem(fix_id)}*" for fix_id in fix_ids]
    for args in (["init"], ["add", "."], ["rm", "-f", *files]):
        subprocess.run(["git", *args], cwd=copy, check=True, capture_output=True)
    registry = copy / "shared/registry.py"
    for fix_id in fix_ids:
        text = re.sub(rf'.*"{fix_id}": .*\n', "", registry.read_text())
        registry.write_text(text.replace("...] = (", f'...] = ("{fix_id}", '))


def without(fix_ids, tmp_path):
    """Ways to run Python, and to ask a command for its JSON, on a copy that lacks these fixes."""
    copy = tmp_path / "copy"
    retire(fix_ids, copy)

    def run(*args):
        env = os.environ | {"PYTHONPATH": str(copy), DISABLE: ",".join(fix_ids)}
        done = subprocess.run(
            [sys.executable, *args], capture_output=True, text=True, env=env, cwd=tmp_path
        )
        assert done.returncode in (0, 1, 3) and "Traceback" not in done.stderr, done.stderr
        return done.stdout

    def ask(*args):
        return json.loads(run("-m", "moepad", *args, "--json"))

    return run, ask


@pytest.mark.parametrize("fix_id", FIX_IDS)
def test_the_other_commands_work_without_the_fix(tmp_path, fix_id):
    others = [name for name in FIX_IDS if name != fix_id]
    run, ask = without([fix_id], tmp_path)
    assert "--pairs" in run("-m", "tools.bench", "--help")
    assert ask("explain", MODELS / "dense.json")["findings"] == []
    reference = run("-c", REFERENCE)
    assert f"## `{fix_id}`" not in reference and f"| `{fix_id}` |" in reference
    assert others[0] in run("-m", "moepad", "revert-check", "--help")
    fixes = [case["fix"] for case in ask("verify", "--list")["cases"]]
    assert set(fixes) == set(others)
    model, *flags = DEPLOYMENTS[fix_id].split()
    findings = ask("check", MODELS / f"{model}.json", *flags, *(GPTQ if "int4" in fix_id else ()))[
        "findings"
    ]
    assert [finding["handled"] for finding in findings if finding["id"] == fix_id] == [False]


@pytest.mark.parametrize("kept", [FIX_IDS[::2], FIX_IDS[1::2]], ids=["one half", "the other"])
def test_the_commands_that_run_vllm_work_without_any_of_them(tmp_path, kept):
    run, ask = without([name for name in FIX_IDS if name not in kept], tmp_path)
    fixes = [case["fix"] for case in ask("verify", "--list")["cases"]]
    commands = ("status --json", f"revert-check {min(kept, key=fixes.count)} --json")
    program = ROOT / "tests/programs/commands.py"
    *reports, bench = json.loads(run(program, *commands, "bench --lane cpu --counts-only"))
    status, revert = map(json.loads, reports)
    assert tuple(fix["id"] for fix in status["fixes"]) == kept and status["protected"]
    assert revert["fixes"][0]["verdict"] in ("keep", "redundant")
    assert "vLLM" in bench
