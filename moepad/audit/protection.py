"""Whether a running server is protected, by what its workers say."""

from collections.abc import Iterator
from typing import NamedTuple

from moepad.shared import gauges
from moepad.shared.errors import Exit, worst
from moepad.shared.gauges import Worker
from moepad.shared.judgement import BROKEN, CLEAN, DENSE, MENDED
from moepad.shared.registry import FIX_IDS

_SOUND = (CLEAN, MENDED, DENSE)


def _objections(worker: Worker) -> Iterator[tuple[Exit, str]]:
    guard = worker["guard"]
    if gauges.readings(worker)["dirty"]:
        yield Exit.PROBLEM, "a layer's padding is not zero"
    if BROKEN in (guard["verdict"], guard["proof"]):
        yield Exit.PROBLEM, "the guard found the layout broken"
    elif guard["verdict"] not in _SOUND:
        yield Exit.UNDETERMINED, f"the guard's verdict is {guard['verdict']}"
    if worker["dummy_weights"]:
        yield Exit.UNDETERMINED, "its weights are random ones, from --load-format dummy"
    if guard["verdict"] == DENSE:
        return
    # The verdict covers each fix of the worker's wheel, whether or not that is applied.
    known = {fix["id"] for fix in worker["fixes"]}
    if lacking := ", ".join(fix_id for fix_id in FIX_IDS if fix_id not in known):
        yield Exit.UNDETERMINED, f"its wheel lacks {lacking}, and cannot say if it needs them"


def worker_exit_code(worker: Worker) -> Exit:
    return worst(code for code, _ in _objections(worker))


class ServerStatus(NamedTuple):
    name: str
    workers: list[Worker]
    silence: str = "none of its workers answered"
    """The reason, if there are none."""

    @property
    def objections(self) -> dict[str, Exit]:
        """Why it cannot be called protected."""
        found = {words: code for each in self.workers for code, words in _objections(each)}
        if not self.workers:
            found[self.silence] = Exit.UNDETERMINED
        elif any(worker["workers"] != len(self.workers) for worker in self.workers):
            found["not all of its workers answered"] = Exit.UNDETERMINED
        return found

    @property
    def exit_code(self) -> Exit:
        return worst(self.objections.values())

    def with_details(self, detailed: list[Worker]) -> "ServerStatus":
        """Adds what the workers said in dev mode. A worker whose metrics showed a worse state
        keeps those, so that a second answer can never hide a fault."""
        by_rank = {worker["rank"]: worker for worker in self.workers}
        for worker in detailed:
            known = by_rank.get(worker["rank"], worker)
            both = {k: v for k, v in known.items() if k != "zero_fill_counts"} | worker
            codes = [worker_exit_code(each) for each in (both, known)]
            by_rank[worker["rank"]] = both if worst(codes) == codes[0] else known
        return self._replace(workers=[by_rank[rank] for rank in sorted(by_rank)])
