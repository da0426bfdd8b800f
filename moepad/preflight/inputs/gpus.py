"""The GPUs that are modelled, and finding out which one this machine has."""

import re
from pathlib import Path
from typing import NamedTuple

from moepad.preflight.names import Chip
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError, UndeterminedError

SM80_ITSELF = ("a100", "a800", "a30")
"""The rest of their row is sm86, which differs in one rule."""
CHIPS = {
    Chip.SM100: ("b200", "b300", "gb200", "gb300"),
    Chip.SM90: ("h100", "h200", "h800", "h20", "gh200"),
    Chip.SM80: (*SM80_ITSELF, "a10", "a10g", "a40", "rtxa6000", "rtx3090"),
    Chip.SM89: ("l40s", "l40", "l4", "l20", "rtx4090", "rtx6000ada"),
    Chip.SM120: ("rtx5090", "rtxpro6000", "dgxspark", "gb10"),
    Chip.GFX942: ("mi300x", "mi308x", "mi325x"),
    Chip.GFX950: ("mi355x", "mi350x"),
}
NAMES = ", ".join(name for names in CHIPS.values() for name in names)
OTHER_GPU = re.compile(
    r"([altvphbr]|gb|vr|mi|sm|gfx)\d+[a-z]?|(rtx|rx|gtx).*|radeon|geforce|nvidia|amd|tesla|thor",
    re.ASCII,
)
# Chips that vLLM's MoE code treats as another.
SAME_AS = {"sm86": "a10", "sm103": "b300", "sm121": "dgxspark", "spark": "dgxspark"}
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


class UnknownGpuError(UndeterminedError):
    def __init__(self, name: str) -> None:
        self.name = plain(name)
        super().__init__(f"the GPU '{self.name}' is not modelled; these are: {NAMES}")


class Gpu(NamedTuple):
    name: str
    chip: Chip

    @property
    def rocm(self) -> bool:
        return self.chip in (Chip.GFX942, Chip.GFX950)


def resolve_gpu(asked: str | None) -> Gpu:
    """From a name such as `b200`, `gfx950` or `NVIDIA H100 80GB HBM3`; detected if None."""
    name = asked if asked is not None else _nvidia_name() or _amd_name()
    if name is None:
        raise UndeterminedError(f"no GPU was detected here: pass --gpu, one of {NAMES}")
    words = re.findall(r"[a-z0-9]+", name.lower())
    runs = ["".join(words[at : at + size]) for size in (3, 2, 1) for at in range(len(words))]
    spellings = [each for run in runs for each in (SAME_AS.get(run, run), f"{run}x", f"rtx{run}")]
    found = {
        chip: Gpu(word if word in names else names[0], chip)
        for word in reversed(spellings)
        for chip, names in CHIPS.items()
        if word in names or word == chip
    }
    if len(found) > 1:
        raise BadInputError(f"'{plain(name)}' names more than one GPU")
    if found:
        return found.popitem()[1]
    if asked is None or any(OTHER_GPU.fullmatch(word) for word in words):
        raise UnknownGpuError(name)
    raise BadInputError(f"--gpu '{plain(name)}' is not one of {NAMES}")


def _nvidia_name() -> str | None:
    import subprocess

    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return output.decode(errors="replace").strip().partition("\n")[0] or None


def _amd_name() -> str | None:
    for path in sorted(KFD_NODES.glob("*/properties")):
        try:
            match = re.search(r"^gfx_target_version ([1-9]\d*)", path.read_text(), re.MULTILINE)
        except OSError:  # A container may not read the nodes of GPUs that it was not given.
            continue
        if match:
            version = int(match[1])
            return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    return None
