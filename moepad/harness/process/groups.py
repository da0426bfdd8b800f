"""Runs a group of ranks as forked processes, under a deadline."""

import ctypes
import multiprocessing
import os
import pkgutil
import signal
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

# After one rank fails, the others get this long to report a failure of their own.
_GRACE = 3.0
_PR_SET_PDEATHSIG = 1


class RankError(Exception):
    """Raised from a rank's real error, to send back what the rank had found until then."""


@dataclass(frozen=True)
class Group:
    function: str
    """`module:function`, called in every rank as `function(rank, folder, *args)`."""
    args: tuple[Any, ...] = ()
    ranks: int = 1
    env: dict[str, str] = field(default_factory=dict)
    deadline: float = 300


@dataclass
class RankResult:
    rank: int
    value: Any = None
    error: str = ""
    log: str = ""


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def describe_error(error: BaseException) -> str:
    """A bare assertion says nothing but its line."""
    words = str(error).strip() or traceback.extract_tb(error.__traceback__)[-1].line
    return f"{type(error).__name__}: {words}"


def _rank_main(group: Group, rank: int, folder: Path, pipe: Connection) -> None:
    die_with_parent()
    with open(folder / f"{rank}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(group.env)
    result = RankResult(rank)
    try:
        result.value = pkgutil.resolve_name(group.function)(rank, folder, *group.args)
    except Exception as raised:
        error: BaseException = raised
        if isinstance(raised, RankError) and raised.__cause__:
            result.value, error = raised.args[0], raised.__cause__
        traceback.print_exception(error)
        result.error = describe_error(error)
    pipe.send(result)
    # Leaving now would break the collectives of the ranks that are still at work.
    signal.pause()


def _death(rank: int, process: Any) -> RankResult:
    process.join(1)
    code = process.exitcode or 0
    how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    return RankResult(rank, error=f"died ({how})")


def run_group(group: Group) -> list[RankResult]:
    """Every rank's result, in the order that they came: the first error is the likely cause."""
    context = multiprocessing.get_context("fork")
    results: list[RankResult] = []
    with tempfile.TemporaryDirectory() as name:
        folder, pending, processes = Path(name), {}, []
        for rank in range(group.ranks):
            reader, writer = context.Pipe(duplex=False)
            processes.append(context.Process(target=_rank_main, args=(group, rank, folder, writer)))
            processes[-1].start()
            writer.close()
            pending[reader] = rank
        end = time.monotonic() + group.deadline
        while ready := pending and wait(list(pending), max(end - time.monotonic(), 0)):
            for reader in [reader for reader in pending if reader in ready]:
                rank = pending.pop(reader)
                try:
                    results.append(reader.recv())
                except (EOFError, OSError):
                    results.append(_death(rank, processes[rank]))
                if results[-1].error:
                    end = min(end, time.monotonic() + _GRACE)
        failed = any(result.error for result in results)
        reason = "stopped, as another rank failed" if failed else f"hung for {group.deadline:g} s"
        results += [RankResult(rank, error=reason) for rank in pending.values()]
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
        for result in results:
            log = folder / f"{result.rank}.log"
            result.log = log.read_text(errors="replace") if log.exists() else ""
    return results
