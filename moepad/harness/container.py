"""What vLLM's processes need of the machine, and a container may lack."""

import os
import pwd
import shutil
import site
import tempfile
from collections.abc import Mapping
from pathlib import Path

from moepad.shared.errors import UndeterminedError

SHARED_MEMORY = Path("/dev/shm")
LEAST_BYTES = 32 * 2**20
_CURE_TEMP = "Mount a writable volume, such as an emptyDir, on /tmp, or point TMPDIR at one."
_CURE_SHM = (
    "Start the container with --shm-size 1g, or mount an emptyDir with `medium: Memory` there."
)
_IN_HOME = (".cache/vllm", ".cache/flashinfer", ".config/vllm", ".triton", ".aiter", ".humming")
_CACHES = (
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "VLLM_CACHE_ROOT",
    "VLLM_CONFIG_ROOT",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
)
_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH")
_FOLDERS = (*_CACHES, "HF_HOME", "HF_HUB_CACHE", "PYTHONUSERBASE", "AITER_JIT_DIR")


class ContainerError(UndeterminedError):
    """It says nothing of vLLM or of the plugin."""


def _require_room(folder: Path | str, what: str, cure: str) -> None:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(4096))
        room = shutil.disk_usage(folder)
    except OSError as error:
        raise ContainerError(f"cannot write to {what} {folder}: {error.strerror}. {cure}") from None
    if room.total and room.free < LEAST_BYTES:  # a tmpfs without a limit reports no size
        raise ContainerError(f"{what} {folder} is full: {room.free // 2**20} MiB are free. {cure}")


def require_temp_folder() -> None:
    try:
        folder = tempfile.gettempdir()
    except OSError:
        raise ContainerError(f"no temp folder is writable and has room. {_CURE_TEMP}") from None
    _require_room(folder, "the temp folder", _CURE_TEMP)


def require_shared_memory() -> None:
    """Without it one rank fails, and the others wait for it until their deadline."""
    _require_room(SHARED_MEMORY, "the shared memory at", _CURE_SHM)


def blame_a_full_disk(errors: str) -> None:
    """For a failure whose own files have been deleted since, so that there is room again."""
    if f"Insufficient space in {SHARED_MEMORY}" in errors:  # Docker's default is too little
        raise ContainerError(f"{SHARED_MEMORY} is too small for a server's queues. {_CURE_SHM}")
    if "No space left on device" in errors or "Disk quota exceeded" in errors:
        raise ContainerError(
            f"the temp folder {tempfile.gettempdir()} or {SHARED_MEMORY} filled up. "
            f"For the first: {_CURE_TEMP} For the second: {_CURE_SHM}"
        )


def _can_make(folder: str) -> bool:
    nearest = next(each for each in (Path(folder), *Path(folder).parents) if os.path.exists(each))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def for_children(given: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """The variables of processes that start in `scratch`, and must find the packages that we do.

    Caches that cannot be written move there too.
    """
    env = dict(given)
    for name in _SEARCH_PATHS:
        if env.get(name):
            env[name] = os.pathsep.join(map(os.path.abspath, env[name].split(os.pathsep)))
    env |= {
        name: os.path.abspath(os.path.expanduser(env[name])) for name in _FOLDERS if env.get(name)
    }
    home = os.path.abspath(env.get("HOME") or os.path.expanduser("~"))
    cache = env.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    for name in _CACHES:
        if env.get(name) and not _can_make(env[name]):
            env[name] = str(scratch / "home" / name.lower())
    if home.endswith("~") or not all(_can_make(os.path.join(home, each)) for each in _IN_HOME):
        (scratch / "home").mkdir(exist_ok=True)
        if os.path.isdir(models := os.path.join(cache, "huggingface")):
            env.setdefault("HF_HOME", models)
        env.setdefault("PYTHONUSERBASE", site.getuserbase())
        env["HOME"] = str(scratch / "home")
    if env.get("HF_HOME") and not _can_make(env["HF_HOME"]):
        env.setdefault("HF_MODULES_CACHE", str(scratch / "home/modules"))
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:  # a pod's runAsUser; torch names its cache after the user
        env.setdefault("USER", str(os.getuid()))
    return env
