"""For the processes of a benchmark, which compile side by side and then time one at a time."""

import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moepad.shared.settings import VARIABLES


def forget_the_users_settings() -> None:
    for name in VARIABLES:
        os.environ.pop(name, None)


@contextmanager
def alone(file: Path) -> Iterator[None]:
    with open(file, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def wait_for_all(rank: int, folder: Path, count: int) -> None:
    folder.mkdir(exist_ok=True)
    (folder / f"ready-{rank}").touch()
    while len(list(folder.glob("ready-*"))) < count:
        time.sleep(0.2)


def kernel_name(signature: str) -> str:
    """Without the types that a profiler adds."""
    return re.split("[<(]", re.sub(r"^void |\(anonymous namespace\)::", "", signature))[0]
