"""What a `vllm serve` needs to run on the cpu lane. No torch here: the client imports this."""

import gc
import os
from collections.abc import Mapping
from pathlib import Path

from moepad.harness import compat
from moepad.harness.spec import Case, Vendor
from moepad.matrix.standins import labels

VENDOR = "MOEPAD_STAND_IN_VENDOR"
_PLUGIN = "moepad_stand_in"
_WORKER = "moepad.matrix.standins.cpu_worker"

ARGUMENTS = (
    *("--enforce-eager", "--compilation-config", '{"custom_ops": ["none"]}'),
    *("--worker-cls", f"{_WORKER}.StandInWorker", "--kv-cache-memory-bytes", str(2**26)),
    *("--max-num-batched-tokens", "256", "--max-num-seqs", "4", "--api-server-count", "1"),
)


def platform_plugin() -> str:
    gc.set_threshold(100_000)  # a server then imports vLLM a fifth sooner
    return "moepad.matrix.standins.cpu_platform.ServerPlatform"


def environment(vendor: Vendor, folder: Path, base: Mapping[str, str]) -> dict[str, str]:
    """The platform is an entry point only on this server's path, never an installed one."""
    info = folder / "site" / f"{_PLUGIN}-0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_PLUGIN}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        f"[vllm.platform_plugins]\n{_PLUGIN} = {__name__}:platform_plugin\n"
    )
    env = {
        VENDOR: vendor,
        "PYTHONPATH": os.pathsep.join(filter(None, (str(info.parent), base.get("PYTHONPATH")))),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CPU_SIM_MULTI_NUMA": "0",  # set at all, it lets DP ranks share a NUMA node
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_TARGET_DEVICE": "cuda",  # `cpu` would choose vLLM's own platform over any plugin
    }
    if compat.has_v1_runner():
        env["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    if "VLLM_PLUGINS" in base:
        env["VLLM_PLUGINS"] = f"{base['VLLM_PLUGINS']},{_PLUGIN}"
    return env


def stand_ins(case: Case) -> list[str]:
    kernels = {
        "nvidia": [labels.TRTLLM, labels.TRTLLM_INTERLEAVE],
        "amd": [labels.AITER, labels.AITER_SHUFFLES],
    }
    common = [labels.IDENTITY, labels.GLOO, labels.TOP_K, labels.CPU_OPS]
    unquantised = labels.CUTLASS if case.backend == "flashinfer_cutlass" else labels.TRITON
    return sorted(([unquantised] if case.trained else kernels[case.vendor]) + common)
