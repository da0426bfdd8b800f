"""Whether the weights fit on a GPU."""

from collections.abc import Iterator
from contextlib import suppress

from moepad.preflight.findings.faults import Severity
from moepad.preflight.findings.finding import Finding
from moepad.preflight.findings.limits import VLLM
from moepad.preflight.inputs.gpu_memory import Memory
from moepad.preflight.rules.deployment import Deployment

DOES_NOT_FIT = "weights-do-not-fit"
WHEN = (
    "Error: the weights exceed what vLLM may use of a GPU. A warning if they may: the estimate is "
    "too close, the GPU comes in several sizes, or layers are offloaded in groups."
)
_UPSTREAM = f"{VLLM}/blob/main/vllm/config/cache.py"
_ACCURACY = 0.05
_DEFAULT_SHARE = 0.92


def _number(d: Deployment, flag: str, default: float) -> float:
    with suppress(KeyError, ValueError):
        return float(str(d.serve.other_flags[flag]))
    return default


def fit_findings(d: Deployment, memory: Memory, weights_gib: float) -> Iterator[Finding]:
    share = _number(d, "gpu-memory-utilization", _DEFAULT_SHARE)
    if "kv-cache-memory-bytes" in d.serve.other_flags or not 0 < share <= 1:
        share = 1
    on_gpu = weights_gib - _number(d, "cpu-offload-gb", 0)
    least, most = memory.least * share, memory.most * share
    if on_gpu * (1 + _ACCURACY) <= least:
        return
    severity: Severity = "warning"
    usable, way_out = f"{least:,.1f}", "the estimate is too close to tell"
    if _number(d, "offload-group-size", 0) > 0:
        way_out = "--offload-group-size has to make up the difference"
    elif on_gpu > most:
        severity, way_out = "error", ""
        usable = f"{most:,.1f}" if least == most else f"at most {most:,.1f}"
    elif least != most:
        usable = f"as little as {least:,.1f}"
        way_out = f"state its size, as in --gpu '{d.gpu.name} {memory.least:.0f}GB'"
    detail = (
        f"each GPU would hold about {on_gpu:,.1f} GiB of weights, and vLLM may use {usable} GiB "
        "of one, the KV cache included"
    )
    detail = f"{detail}; {way_out}" if way_out else detail
    yield Finding(DOES_NOT_FIT, severity, detail, "vLLM runs out of GPU memory at start", _UPSTREAM)
