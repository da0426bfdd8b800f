"""Has workers measure requests, and turns a worker's death or silence into a result."""

import pickle
import signal
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from moepad.harness.lanes import find_lane
from moepad.harness.process.groups import Group
from moepad.harness.process.host import STOCK, Host
from moepad.preflight.api import judge
from moepad.preflight.inputs.command import Command
from moepad.preflight.text import plain
from moepad.prove.request import ProofRequest, left_out, make_request
from moepad.prove.results import UNKNOWN, Contents, Measurement, Proof, Side
from moepad.shared.errors import CommandError, UndeterminedError
from moepad.shared.plan import WHOLE_MODEL

WORKER = "moepad.prove.worker:work"
DEADLINE = 900.0
"""For each layer. A vendor's kernels may be compiled on first use."""


def _follow(journal: Path, running: "Future[Any]") -> Iterator[tuple[int, Contents | Measurement]]:
    with open(journal, "rb") as file:
        while True:
            ended, start = running.done(), file.tell()
            try:
                yield pickle.load(file)
            except (EOFError, pickle.UnpicklingError):
                if ended:
                    return
                file.seek(start)
                wait([running], 0.1)


def measure_all(
    host: Host,
    requests: Sequence[ProofRequest],
    env: Mapping[str, str],
    deadline: float = DEADLINE,
    on_change: Callable[[int, Side], None] = lambda *_: None,
    worker: str = WORKER,
) -> list[Side]:
    """In one process for as long as it lives, and in a new one from the layer after its death."""
    sides = [Side() for _ in requests]
    while waiting := [number for number, side in enumerate(sides) if not side.done]:
        journal = host.folder / uuid.uuid4().hex
        journal.touch()
        tasks = [(requests[number], len(sides[number].layers)) for number in waiting]
        # The worker keeps each layer's deadline itself. This one only bounds the whole.
        group = Group(
            worker,
            (tasks, journal, host.lane, deadline),
            1,
            dict(env),
            min(20 * deadline * len(tasks) + 600, 1e6),
        )
        pool = ThreadPoolExecutor(1)
        running = pool.submit(host.run, group)
        pool.shutdown(wait=False)
        for place, result in _follow(journal, running):
            side = sides[waiting[place]]
            if isinstance(result, Measurement):
                side.layers.append(result)
            elif side.contents is None:
                side.contents = result
            elif result != side.contents:
                lost = Measurement("error", result.problem or "the model changed between two runs")
                side.layers += [lost] * (len(side.contents.names) - len(side.layers))
            on_change(waiting[place], side)
        try:
            [end] = running.result()
        except UndeterminedError as error:  # the host is gone, but not what it had measured
            for side in sides:
                side.contents = side.contents or Contents(problem=str(error))
                left = len(side.contents.names) - len(side.layers)
                side.layers += [Measurement(UNKNOWN, str(error))] * left
            break
        number = next((number for number in waiting if not sides[number].done), None)
        if end.error and number is not None:
            hung = str(signal.strsignal(signal.SIGALRM)) in end.error
            words = f"hung for {deadline:g} s" if hung else end.error
            if sides[number].contents is None:
                sides[number].contents = Contents(problem=f"vLLM did not get to the model: {words}")
            else:
                sides[number].layers.append(
                    Measurement("error", words, stage="unknown", log=end.log[-6000:])
                )
            on_change(number, sides[number])
    return sides


def _price(command: Command) -> Iterator[str]:
    """What the padding costs by `check`'s plan, where its rules reach."""
    with suppress(CommandError):
        report = judge(command)
        if price := report.price:
            ids = dict.fromkeys(each.id for each in report.findings if each.id in WHOLE_MODEL)
            yield f"this layout needs {', '.join(ids)}: {price}"


def prove(
    command: Command,
    deadline: float = DEADLINE,
    on_change: Callable[[str, Side], None] = lambda *_: None,
) -> Proof:
    """Raises BadInputError, or UndeterminedError where there is no vLLM or no GPU."""
    request, lane = make_request(command), find_lane("native")
    variables = command.line.variables
    pool = ThreadPoolExecutor()
    with Host(lane, variables) as host:

        def side(name: str, env: Mapping[str, str]) -> Side:
            return measure_all(host, [request], env, deadline, lambda _, s: on_change(name, s))[0]

        versions = host.versions()
        stock, plugin = pool.map(side, ("stock", "plugin"), (STOCK, {}))
    source, layout = plain(command.source(), 200), command.serve.layout.name
    notes = [*left_out(command), *_price(command)]
    return Proof(source, layout, lane.device, versions, stock, plugin, notes)
