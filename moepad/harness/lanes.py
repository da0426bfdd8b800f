"""The five lanes, and which of them this machine can run."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace

from moepad.harness import environment
from moepad.harness.spec import Case, Vendor
from moepad.shared.errors import UndeterminedError

LANES = ("b200", "mi355x", "native", "gpu", "cpu")
NO_LANE = "none"
"""In the report of a run that ended before it had one."""
_VENDORS: dict[str, Vendor] = {"b200": "nvidia", "mi355x": "amd"}
_CHIPS = {"b200": "sm_10", "mi355x": "gfx950"}

# In a process of its own: one that has touched the GPU can no longer fork.
_LIST_GPUS = """
import sys
sys.path[:] = filter(None, sys.path)
import json, torch
def chip(p):
    return p.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{p.major}{p.minor}"
gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(json.dumps([[p.name, chip(p)] for p in gpus]))
"""


@dataclass(frozen=True)
class Lane:
    name: str
    device: str = "CPU"
    gpus: int = 0
    chip: str = ""
    full_size: bool = False
    """Stand-ins at the hardware lanes' sizes, to measure what those need."""

    @property
    def vendor(self) -> Vendor | None:
        if self.name == "native":
            return "amd" if self.chip.startswith("gfx") else "nvidia"
        return _VENDORS.get(self.name)

    @property
    def real(self) -> bool:
        """Nothing is stood in."""
        return self.vendor is not None

    @property
    def slots(self) -> int:
        """How many ranks of different groups may run at once."""
        cores = len(os.sched_getaffinity(0))
        if self.name == "native":  # its cases are small, and each is one process
            return min(cores, 16)
        return 1 if self.real else min(2 * cores, 20)

    def skip(self, case: Case) -> tuple[str, str] | None:
        """The verdict and the reason, for a case that this lane does not run."""
        if case.part and self.gpus:
            return "not applicable", "it is about vLLM's own code, and no kernel: see the cpu lane"
        if self.name == "gpu" and case.server:
            return "not run", "the stand-in server runs on the CPU: see the cpu lane"
        if not self.real:
            no_stand_in = case.in_vllm and (case.server or case.backend == "triton")
            no_stand_in |= case.experts.quant == "fp8-block"
            if no_stand_in and not (case.trained or case.part):
                return "not applicable", "its kernel has no stand-in: see the native lane"
            return None
        if case.vendor != self.vendor and case.backend != "triton":
            return "not applicable", "the other vendor's case"
        if self.name == "native" and not case.in_vllm:
            on_cutlass = case.backend == "flashinfer_cutlass"
            hopper_has_it = on_cutlass and case.experts.quant in ("bf16", "fp8", "fp8-block")
            if not hopper_has_it or not self.chip.startswith(("sm_9", "sm_10")):
                return (
                    "not applicable",
                    f"see the {'b200' if case.vendor == 'nvidia' else 'mi355x'} lane",
                )
            if not environment.installed("flashinfer-python"):
                return "not run", "FlashInfer is not installed"
        if case.server and case.ranks > self.gpus and not (case.in_vllm and case.dp == 1):
            return "not run", f"needs {case.ranks} GPUs; this machine has {self.gpus}"
        return None

    def in_turn(self, case: Case) -> bool:
        """Whether the case's ranks take turns in one process, for want of a GPU each.

        With stand-ins, many ranks that are only read back do so too, which is quicker.
        """
        if case.part:
            return True
        if self.full_size:  # as on a machine of eight GPUs
            return case.ranks > 8
        return case.ranks > self.gpus if self.real else case.in_vllm and case.ranks > 4

    def sized(self, case: Case) -> Case:
        """The case as this lane runs it."""
        if not (self.real or self.full_size):
            return case
        full_size = case.experts.full_size if self.name != "native" else None
        count, top_k = full_size or (case.experts.count, case.experts.top_k)
        # In an engine an idle rank runs one dummy token; real kernels never get none.
        batches = tuple(tuple(max(n, 1) for n in tokens) for tokens in case.batches)
        if case.repeated:
            batches = ((4096,), *((n,) for n in (1, 2, 4, 7, 8, 16, 32, 64)))
        experts = replace(case.experts, count=count, top_k=top_k)
        return replace(case, experts=experts, batches=batches)


CPU = Lane("cpu")


def list_gpus() -> list[tuple[str, str]]:
    """The name and the chip of each GPU that torch can use."""
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))):
        return []
    try:
        probe = subprocess.run(
            # Without the current folder on its path, where a `torch.py` could be.
            [sys.executable, "-c", _LIST_GPUS],
            capture_output=True,
            text=True,
            timeout=300,
        )
    except subprocess.TimeoutExpired:
        raise UndeterminedError("the GPU driver did not answer; try --lane cpu") from None
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise UndeterminedError(f"torch could not list the GPUs ({cause}); try --lane cpu")
    return [(name, chip) for name, chip in json.loads(probe.stdout.splitlines()[-1])]


def find_lane(wanted: str | None = None) -> Lane:
    """The lane asked for, or else the most real one that this machine has."""
    environment.require_vllm()
    gpus = [] if wanted == "cpu" else list_gpus()
    if not gpus:
        if wanted in (None, "cpu"):
            return CPU
        raise UndeterminedError(f"the {wanted} lane needs a GPU, and torch finds none here")
    device, chip = gpus[0]
    own = next((name for name, prefix in _CHIPS.items() if chip.startswith(prefix)), "native")
    name = wanted or own
    if name not in (own, "native", "gpu"):
        raise UndeterminedError(f"the {name} lane needs that GPU, and this is {device} ({chip})")
    if name == "b200":
        environment.require_flashinfer()
    if name == "mi355x":
        environment.require_aiter()
    return Lane(name, f"{device} ({chip})", len(gpus), chip)
