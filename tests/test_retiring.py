"""Carries out docs/adding-a-fix.md's steps for each fix, on a copy, and then uses that copy."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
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
}
GPTQ = (
    "--hf-overrides",
    json.dumps({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}),
)


def retire(fix_id, copy):
    ignore = shutil.ignore_patterns(".*", "build", "dist", "reports", "__pycache__")
    shutil.copytree(ROOT, copy, ignore=ignore, symlinks=True)
    for args in (["init"], ["add", "."], ["rm", "-f", f"*{file_stem(fix_id)}*"]):
        subprocess.run(["git", *args], cwd=copy, check=True, capture_output=True)
    registry = copy / "shared/registry.py"
    text = re.sub(rf'.*"{fix_id}": .*\n', "", registry.read_text())
    registry.write_text(text.replace("...] = (", f'...] = ("{fix_id}", '))


@pytest.mark.parametrize("fix_id", FIX_IDS)
def test_every_command_works_without_the_fix(tmp_path, fix_id):
    copy, others = tmp_path / "copy", [name for name in FIX_IDS if name != fix_id]
    retire(fix_id, copy)

    def run(*args):
        env = os.environ | {"PYTHONPATH": str(copy), DISABLE: fix_id}
        done = subprocess.run(
            [sys.executable, *args], capture_output=True, text=True, env=env, cwd=tmp_path
        )
        assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
        return done.stdout

    def ask(*args):
        return json.loads(run("-m", "moepad", *args, "--json"))

    assert f"## `{fix_id}`" not in run(copy / "ci/fix_index.py")
    assert f"| `{fix_id}` |" in run(copy / "ci/rule_tables.py")
    assert others[0] in run("-m", "moepad", "revert-check", "--help")
    fixes = [case["fix"] for case in ask("verify", "--list")["cases"]]
    assert set(fixes) == set(others)
    model, *flags = DEPLOYMENTS[fix_id].split()
    findings = ask("check", MODELS / f"{model}.json", *flags, *(GPTQ if "int4" in fix_id else ()))[
        "findings"
    ]
    assert [finding["handled"] for finding in findings if finding["id"] == fix_id] == [False]

    quickest = min(others, key=fixes.count)
    with ThreadPoolExecutor() as pool:
        status, revert = pool.submit(ask, "status"), pool.submit(ask, "revert-check", quickest)
    assert [fix["id"] for fix in status.result()["fixes"]] == others
    assert status.result()["protected"]
    assert revert.result()["fixes"][0]["verdict"] in ("keep", "redundant")
    assert "--pairs" in run("-m", "moepad.bench", "--help")
    if (ROOT / f"moepad/bench/{file_stem(fix_id)}.py").exists():
        assert "vLLM" in run("-m", "moepad.bench", "--lane", "cpu", "--counts-only")
