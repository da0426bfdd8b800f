"""Starts the process that forks the ranks, hands it groups, and leaves nothing of it behind."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path

from moepad.harness import aiter_tuning, compat, container
from moepad.harness.lanes import Lane
from moepad.harness.process.groups import Group, RankResult
from moepad.harness.results import UNKNOWN_VLLM
from moepad.shared.errors import UndeterminedError
from moepad.shared.settings import DISABLE, DRY_RUN, GUARD
from moepad.shared.text import one_line

LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}
# Not the empty string, which vLLM reads as "Ray will assign a GPU later".
NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
_STAND_IN = {
    "OMP_NUM_THREADS": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # large tensors are otherwise paged in slowly
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
    aiter_tuning.TABLE: "",  # an image's own table is for its real AITER, and may not be there yet
    aiter_tuning.BYPASS: "0",
}
STOCK = {DISABLE: "all", GUARD: "off"}
"""The variables under which a rank is stock vLLM."""
_START_UP = 300


def lane_environment(lane: Lane) -> dict[str, str]:
    return {
        **os.environ,
        **LOOPBACK,
        **({} if lane.real else _STAND_IN),
        **({} if lane.gpus else NO_GPU),
        "PYTHONUNBUFFERED": "1",
        DRY_RUN: "0",
    }


def group_members(group: int) -> list[Path]:
    """The /proc folder of each live process in the group."""
    members = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, process_group = stat.read_text().rpartition(")")[2].split()[:3]
            if int(process_group) == group and state != "Z":
                members.append(stat.parent)
    return members


def stop_process_group(leader: "subprocess.Popen[bytes]", patience: float = 5) -> None:
    """SIGTERM first, which lets Python's resource tracker free the ranks' shared memory."""
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader.pid, signal_number)
        end = time.monotonic() + patience
        while group_members(leader.pid) and time.monotonic() < end:
            time.sleep(0.02)
    leader.wait()


class Host:
    """`run` may be called from many threads; the ranks alive at once are kept to `lane.slots`."""

    def __init__(self, lane: Lane, env: Mapping[str, str] | None = None, preload: str = "") -> None:
        """`preload` is a `module:function` that does the shared imports in place of the lane's."""
        self.lane = lane
        self._busy, self._answered = 0, False
        self._turn = threading.Lock()
        self._slots = threading.Condition()
        container.require_temp_folder()
        if lane.name != "native":  # whose ranks take turns in one process
            container.require_shared_memory()
        self._temporary = tempfile.TemporaryDirectory(prefix="moepad-", ignore_cleanup_errors=True)
        self.folder = Path(self._temporary.name)
        with socket.socket(socket.AF_UNIX) as listener, open(self.folder / "log", "w") as log:
            # Through /proc, since a socket's path holds only about a hundred bytes.
            self._folder_fd = os.open(self.folder, os.O_RDONLY)
            self._address = f"/proc/self/fd/{self._folder_fd}/socket"
            listener.bind(self._address)
            listener.listen(64)
            # On ROCm, vLLM reads at import the variables that each case sets for itself.
            preload = (
                preload or {None: lane.name, "nvidia": "real", "amd": "libraries"}[lane.vendor]
            )
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "moepad.harness.process.forker",
                    str(listener.fileno()),
                    preload,
                ],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                cwd=self.folder,
                env=container.for_children(
                    {
                        **lane_environment(lane),
                        **compat.compile_environment(),
                        "HF_HUB_OFFLINE": "1",
                        GUARD: "off",  # its ranks build models in order to measure them
                        "TMPDIR": str(self.folder),
                        "VLLM_RPC_BASE_PATH": ".",
                        "TORCHINDUCTOR_COMPILE_THREADS": "1",
                        **(env or {}),
                    },
                    self.folder,
                ),
            )

    @property
    def process_group(self) -> int:
        return self._process.pid

    def __enter__(self) -> "Host":
        return self

    def __exit__(self, *_: object) -> None:
        stop_process_group(self._process)
        self._process.communicate()
        os.close(self._folder_fd)
        self._temporary.cleanup()

    @contextlib.contextmanager
    def _room_for(self, ranks: int) -> Iterator[None]:
        with self._turn, self._slots:
            self._slots.wait_for(lambda: not self._busy or self._busy + ranks <= self.lane.slots)
            self._busy += ranks
        try:
            yield
        finally:
            with self._slots:
                self._busy -= ranks
                self._slots.notify_all()

    def run(self, group: Group) -> list[RankResult]:
        with self._room_for(group.ranks), socket.socket(socket.AF_UNIX) as client:
            try:
                client.connect(self._address)
                with Connection(client.detach()) as connection:
                    connection.send(group)
                    if not connection.poll(group.deadline + _START_UP):
                        raise TimeoutError
                    results: list[RankResult] = connection.recv()
                    self._answered = True
                    container.blame_a_full_disk("".join(result.error for result in results))
                    return results
            except (OSError, EOFError):
                container.require_temp_folder()
                what = "vLLM's host process ended" if self._answered else "vLLM could not be loaded"
                words = self._last_words()
                if not self._answered and self._failed_in_our_code():
                    what = UNKNOWN_VLLM
                raise UndeterminedError(f"{what}: {words}") from None

    def versions(self) -> dict[str, str | None]:
        """The libraries' versions as the ranks find them, which may differ from this process's."""
        [found] = self.run(Group("moepad.harness.environment:versions_in_a_rank"))
        if found.error:
            raise UndeterminedError(f"vLLM could not be loaded: {found.error}")
        return dict(found.value)

    def _failed_in_our_code(self) -> bool:
        """Whether a stand-in or the harness asked vLLM for a name that it no longer has."""
        log = (self.folder / "log").read_text(errors="replace")
        last_frame = log.rpartition('  File "')[2].partition('"')[0]
        missing = self._last_words().startswith(("AttributeError", "ImportError: cannot import"))
        return missing and last_frame.startswith(str(Path(compat.__file__).parent))

    def _last_words(self) -> str:
        log = self.folder / "log"
        lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
        if (code := self._process.poll()) is not None and code < 0:
            return f"{signal.strsignal(-code)}, perhaps for lack of memory"
        return one_line(lines[-1]) if lines else "its process ended or hung without a word"
