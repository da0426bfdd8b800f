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
    "Error: the weights exceed what vLLM may use of a GPU. A warning with offloading, or if the "
    "GPU's memory is not known."
)
_UPSTREAM = f"{VLLM}/blob/main/vllm/config/cache.py"
_ACCURACY = 0.05
_DEFAULT_SHARE = 0.92
_OFFLOADS = ("cpu-offload-gb", "offload-group-size")


def _number(d: Deployment, flag: str, default: float) -> float:
    with suppress(KeyError, ValueError):
        return float(str(d.serve.other_flags[flag]))
    return default


def fit_findings(d: Deployment, memory: Memory, weights_gib: float) -> Iterator[Finding]:
    share = _number(d, "gpu-memory-utilization", _DEFAULT_SHARE)
    if "kv-cache-memory-bytes" in d.serve.other_flags or not 0 < share <= 1:
        share = 1
    usable = memory.gib * share
    if weights_gib * (1 - _ACCURACY) <= usable:
        return
    offloads = [f"--{flag}" for flag in _OFFLOADS if _number(d, flag, 0) > 0]
    detail = (
        f"each GPU would hold about {weights_gib:,.0f} GiB of weights, and vLLM may use "
        f"{'' if memory.known else 'at most '}{usable:,.0f} GiB of one"
    )
    if offloads:
        detail += f"; {offloads[0]} has to make up the difference"
    elif not memory.known:
        detail += f"; state its size, as in --gpu '{d.gpu.name} {memory.gib:.0f}GB'"
    severity: Severity = "error" if memory.known and not offloads else "warning"
    yield Finding(DOES_NOT_FIT, severity, detail, "vLLM runs out of GPU memory at start", _UPSTREAM)
