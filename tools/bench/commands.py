"""Times the plugin's start and the commands, and adds that to the benchmark's JSON if given one."""

import compileall
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import moepad
from moepad.harness.lanes import CPU, find_lane
from moepad.harness.process.host import LOOPBACK
from moepad.matrix import runner
from moepad.matrix.cases import BY_ID
from moepad.matrix.job import Job
from moepad.shared.settings import DRY_RUN
from tools import ROOT
from tools.own_ranks import host_for

MODELS = ROOT / "tests/preflight/models"
_REGISTER = """
import time, vllm.plugins
start = time.thread_time()
from moepad import cuda_fix, load_fix, rocm_fix
for package in (cuda_fix, rocm_fix, load_fix):
    package.register()
print(time.thread_time() - start)
"""


def _seconds(work: Callable[[], object]) -> float:
    start = time.thread_time()
    work()
    return time.thread_time() - start


def registration() -> float:
    env = os.environ | {"VLLM_TARGET_DEVICE": "cpu"}
    return float(subprocess.check_output([sys.executable, "-c", _REGISTER], env=env).split()[-1])


def guard_in_a_rank(rank: int, folder: Path, job: Job) -> float:
    from vllm.model_executor.model_loader.utils import initialize_model

    from moepad.guard.verdict import judge_built
    from moepad.matrix.worker.observe import started

    with started(job, rank, folder) as (config, _):
        model = initialize_model(config)
        return _seconds(lambda: judge_built(config, model))


def guard() -> float:
    job = Job(replace(BY_ID["align-ct-int4-384-tp2"], backend="auto"), CPU)
    with host_for(CPU) as host:
        first = host.run(
            runner.job_group(job, {}, function="tools.bench.commands:guard_in_a_rank")
        )[0]
    if first.error:
        raise RuntimeError(first.log)
    return float(first.value)


def fleet() -> float:
    from moepad.preflight.fleet import check_all
    from moepad.preflight.inputs.manifests import read_manifest
    from moepad.preflight.inputs.place import Place

    model = str(MODELS / "gemma-4.json")
    containers = (
        {"image": "vllm/vllm-openai:v0.32.0", "args": [model, "-tp", str(2 ** (n % 4))]}
        for n in range(200)
    )
    pods = ({"kind": "Pod", "spec": {"containers": [each]}} for each in containers)
    text = "\n---\n".join(map(json.dumps, pods)).encode()
    return _seconds(lambda: list(check_all(read_manifest(text, "pods", Place()), ["b200"])))


def log() -> float:
    from moepad.preflight.explain import explain

    line = b"INFO [loggers.py:1] Engine 000: Avg prompt throughput: 0.0 tokens/s\n"
    data = io.BytesIO(line * (2**28 // len(line)))
    return _seconds(lambda: explain(data))


IN_PROCESS = {
    "Registering the plugins": registration,
    "The guard's verdict on a model": guard,
    "`check --from`, 200 deployments": fleet,
    "`explain`, 256 MiB of log": log,
}


def _wall(words: list[object], runs: int = 1, **env: str) -> float:
    """The median of whole processes. One that fails would have no time worth giving."""
    command, times = [sys.executable, "-m", *map(str, words)], []
    for _ in range(runs):
        start = time.perf_counter()
        done = subprocess.run(command, env=os.environ | env, capture_output=True, check=False)
        times.append(time.perf_counter() - start)
        if done.returncode:
            said = (done.stdout + done.stderr).decode(errors="replace")[-3000:]
            sys.exit(f"bench: {' '.join(command)} exited with {done.returncode}:\n{said}")
    return statistics.median(times)


def _large_config(file: Path) -> Path:
    """Writes a config as ModelOpt does, with a format for each projection of each expert."""
    config = json.loads((MODELS / "minimax-m3.json").read_text())
    config["text_config"] |= {"num_hidden_layers": 60, "moe_layer_freq": [0] + [1] * 59}
    config["quantization_config"]["quantized_layers"] |= {
        f"model.layers.{layer}.mlp.experts.{expert}.{part}": {
            "quant_algo": "NVFP4",
            "group_size": 16,
        }
        for layer in range(1, 60)
        for expert in range(128)
        for part in ("w1", "w2", "w3")
    }
    file.write_text(json.dumps(config, indent=4))
    return file


def whole_commands(folder: Path, hopper: bool) -> Iterator[tuple[str, float]]:
    check: list[object] = ["moepad", "check", "--gpu", "b200"]
    small, large = MODELS / "gpt-oss-120b.json", _large_config(folder / "large.json")
    yield "`moepad check`, gpt-oss-120b, one layout", _wall([*check, small], 15)
    yield "The same with `--gpus 64`", _wall([*check, small, "--gpus", 64], 15)
    size = large.stat().st_size / 1e6
    yield f"`moepad check`, a config of {size:.0f} MB", _wall([*check, large, "-tp", 4], 15)
    yield "`moepad status`", _wall(["moepad", "status"])
    if not hopper:
        return
    (folder / "config.json").write_text((MODELS / "qwen3-235b.json").read_text())
    cold = {name: str(folder / name) for name in ("TRITON_CACHE_DIR", "VLLM_CACHE_ROOT")}
    proving = _wall(["moepad", "prove", folder, "-tp", 8], 1, **cold)
    yield "`moepad prove`, Qwen3-235B in block FP8 at TP8, compiling its kernels", proving
    serve = ["vllm.entrypoints.cli.main", "serve", folder, "-tp", 8, "--skip-tokenizer-init"]
    serve += ["--attention-backend", "TRITON_ATTN", "--host", "127.0.0.1"]
    yield (
        "The dry run of that model, with its 94 layers",
        _wall(serve, 1, **LOOPBACK, **{DRY_RUN: "1"}),
    )


def tables(times: dict[str, dict[str, float]]) -> Iterator[str]:
    yield "\n| What | CPU time |\n|---|---|"
    yield from (f"| {what} | {seconds:.3f} s |" for what, seconds in times["cpu"].items())
    yield "\n| Command | Wall time |\n|---|---|"
    yield from (
        f"| {what} | {seconds:.{0 if seconds > 5 else 2}f} s |"
        for what, seconds in times["wall"].items()
    )


def main(files: list[str]) -> None:
    runs = {file: json.loads(file.read_text()) for file in map(Path, files)}
    lane = find_lane(next((run["lane"] for run in runs.values()), None))
    for package in Path(moepad.__file__).parent.glob("*/"):  # as an install does
        compileall.compile_dir(package.resolve(), quiet=1)
    times = {"cpu": {what: measure() for what, measure in IN_PROCESS.items()}}
    with tempfile.TemporaryDirectory() as folder:
        times["wall"] = dict(whole_commands(Path(folder), "sm_9" in lane.chip))
    print(*tables(times), sep="\n")
    for file, run in runs.items():
        file.write_text(json.dumps(run | {"commands": times}))


if __name__ == "__main__":
    main(sys.argv[1:])
