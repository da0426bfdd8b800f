"""Times what runs without a kernel: registration, the guard, `check --from` and `explain`."""

import compileall
import io
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import moepad
from moepad.matrix import runner
from moepad.matrix.cases import BY_ID
from moepad.matrix.job import Job
from moepad.matrix.lanes import CPU
from moepad.matrix.process.host import Host

HERE = Path(__file__).resolve().parent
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

    from moepad.guard import start
    from moepad.matrix.worker.observe import started

    with started(job, rank, folder) as (config, _):
        model = initialize_model(config)
        os.environ["VLLM_MOEPAD_GUARD"] = "rules"
        return _seconds(lambda: start._by_rules(config, config.model_config, model))


def guard() -> float:
    job = Job(replace(BY_ID["align-ct-int4-384-tp2"], backend="auto"), CPU)
    with Host(CPU, {"PYTHONPATH": str(HERE)}) as host:
        first = host.run(runner.job_group(job, {}, function="bench_commands:guard_in_a_rank"))[0]
    if first.error:
        raise RuntimeError(first.log)
    return float(first.value)


def fleet() -> float:
    # Not at the top, where the rank that times the guard's imports would already have them.
    from moepad.preflight.fleet import check_all
    from moepad.preflight.inputs.manifests import read_manifest
    from moepad.preflight.inputs.place import Place

    model = str(HERE.parent / "tests/preflight/models/gemma-4.json")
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


TARGETS = {
    "Registering the plugins": (registration, 0.25),
    "The guard's rules, with their import": (guard, 0.2),
    "`check --from`, 200 deployments": (fleet, 2.0),
    "`explain`, 256 MiB of log": (log, 2.5),
}

if __name__ == "__main__":
    for folder in Path(moepad.__file__).parent.glob("*/"):  # as an install does
        compileall.compile_dir(folder.resolve(), quiet=1)
    print("| What | CPU time | Target |\n|---|---|---|")
    for what, (measure, target) in TARGETS.items():
        met = "met" if (seconds := measure()) <= target else "MISSED"
        print(f"| {what} | {seconds:.3f} s | {target:g} s, {met} |")
