"""One real `vllm serve` on loopback, with a deadline, that leaves no process behind."""

import contextlib
import os
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path

from moepad.harness import container
from moepad.harness.engine import free_port
from moepad.harness.process.host import group_members, stop_process_group

_TRACEBACK = "Traceback (most recent call last)"
_ERROR = re.compile(r"\b(\w+(?:Error|Exception): .+|AssertionError$)", re.MULTILINE)
_CAUSE = re.compile(r"Value error, (.+?) \[type=")
_ASSERTION = re.compile(r"\bassert .+")
# The shell leads the group and holds our pipe. If we are killed outright, it ends the server.
_GUARD = """
exec 3<&0
(trap '' TERM; read _ <&3; kill -TERM 0; sleep 3; kill -KILL 0) &
"$@" </dev/null 3<&-
"""


class ServerError(Exception):
    pass


def _at_first_traceback(log: str) -> tuple[str, str, str]:
    """vLLM also logs harmless tracebacks, as warnings."""
    lines = (line for line in log.splitlines() if "WARNING " not in line)
    return "\n".join(lines).partition(_TRACEBACK)


def first_error(log: str) -> str:
    """The end of the first traceback: later ones only say that the engine died."""
    trace = _at_first_traceback(log)[2]
    if not (found := _ERROR.search(trace)):
        return ""
    if found[1] == "AssertionError" and (lines := _ASSERTION.findall(trace, 0, found.start())):
        return f"AssertionError: {lines[-1]}"
    if cause := _CAUSE.search(trace, found.end()) if "ValidationError" in found[1] else None:
        return f"ValidationError: {cause[1]}"
    return found[1].strip()


def excerpt(log: str) -> str:
    """The log around its first traceback, or else its end."""
    before, marker, after = _at_first_traceback(log)
    return before[-2000:] + marker + after[:20000]


class Server:
    def __init__(
        self, args: Sequence[str], env: Mapping[str, str], log: Path, deadline: float
    ) -> None:
        container.require_shared_memory()
        port = free_port()
        self._shared_memory: set[str] = set()
        self.url, self._log = f"http://127.0.0.1:{port}", log
        self._end, self._deadline = time.monotonic() + deadline, deadline
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *args]
        with open(log, "w") as file:
            self._process = subprocess.Popen(
                ["sh", "-c", _GUARD, "sh", *command, "--host", "127.0.0.1", "--port", str(port)],
                env=container.for_children(env, log.parent),
                cwd=log.parent,  # `python -m` imports from its current folder
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        stop_process_group(self._process, patience=3)
        self._process.communicate()
        for segment in self._shared_memory:
            Path(segment).unlink(missing_ok=True)

    def _note_shared_memory(self) -> None:
        """vLLM kills its own resource trackers on the way down, so its queues would stay."""
        for member in group_members(self._process.pid):
            with contextlib.suppress(OSError):
                maps = (member / "maps").read_text(errors="replace")
                self._shared_memory.update(re.findall(r"/dev/shm/psm_\w+", maps))

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def time_left(self) -> float:
        left = self._end - time.monotonic()
        if left <= 0:
            raise ServerError(f"no answer within {self._deadline:g} s")
        return left

    def wait_until_ready(self) -> None:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while self._process.poll() is None:
            timeout = min(self.time_left, 5)
            try:
                opener.open(f"{self.url}/health", timeout=timeout).close()
                return
            except OSError:
                time.sleep(0.5)
            finally:
                self._note_shared_memory()  # on every poll: it may die before it is ready
        last_line = self.log.strip().rpartition(os.linesep)[2]
        raise ServerError(f"the server exited while starting: {last_line}")
