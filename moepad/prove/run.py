"""Has workers measure requests, and turns a worker's death or silence into a result."""

import pickle
import signal
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from moepad.harness.lanes import find_lane
from moepad.harness.process.groups import Group
from moepad.harness.process.host import STOCK, Host
from moepad.preflight.api import judge
from moepad.preflight.inputs.command import Command
from moepad.preflight.text import plain
from moepad.prove.request import ProofRequest, left_out, make_request
from moepad.prove.results import UNKNOWN, WHOLE, Contents, Measurement, Proof, Side
from moepad.prove.whole.request import make_whole_request
from moepad.prove.whole.run import WholeProof
from moepad.shared.errors import CommandError, Exit, UndeterminedError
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


def _record(proof: Proof, pass_file: Path) -> None:
    """Admits the model, or takes back an earlier pass that this proof has not repeated."""
    try:
        if proof.exit_code == Exit.FINE:
            pass_file.parent.mkdir(parents=True, exist_ok=True)
            pass_file.touch()
            proof.admitted = True
        elif proof.exit_code == Exit.PROBLEM:
            pass_file.unlink(missing_ok=True)
    except OSError as error:
        cause = f"cannot write in {plain(pass_file.parent, 200)}: {error.strerror}"
        problem = f"the result could not be recorded: {cause}. Set VLLM_CACHE_ROOT"
        proof.plugin.contents = replace(proof.plugin.contents or Contents(), problem=problem)


def prove_on(
    whole: WholeProof,
    command: Command,
    on_change: Callable[[str, Side], None] = lambda *_: None,
    worker: str = WORKER,
) -> Proof:
    """The whole model is measured where more than its experts is padded, beside its layers."""
    host, versions, padding = whole.host, whole.host.versions(), whole.padding()
    request = replace(make_request(command), on_trial=padding.pass_file is not None)
    runs_whole, pool = padding.is_padded and not padding.is_refused, ThreadPoolExecutor()

    def side(name: str, env: Mapping[str, str]) -> Side:
        def changed(_: int, side: Side) -> None:
            on_change(name, side)

        return measure_all(host, [request], env, whole.deadline, changed, worker)[0]

    sides = pool.map(side, ("stock", "plugin"), (STOCK, whole.env))
    on_stock = pool.submit(whole.on_stock) if runs_whole else None
    found = whole.measure(request.on_trial) if runs_whole else None
    stock, plugin = sides
    if found or padding.is_refused:
        plugin.add(WHOLE, found or Measurement("error", padding.error, stage="build"))
    if on_stock and (refusal := on_stock.result()):
        stock.add(WHOLE, refusal)
    layout = command.serve.layout
    gpus = layout.ranks if host.lane.gpus >= layout.ranks else 1
    notes = [*left_out(command, gpus if runs_whole else 0), *_price(command)]
    source = plain(command.source(), 200)
    proof = Proof(source, layout.name, host.lane.device, versions, stock, plugin, notes)
    if padding.pass_file and runs_whole:
        _record(proof, padding.pass_file)
    return proof


def prove(
    command: Command,
    deadline: float = DEADLINE,
    on_change: Callable[[str, Side], None] = lambda *_: None,
    on_step: Callable[[str], None] = lambda _: None,
) -> Proof:
    """Raises BadInputError, or UndeterminedError where there is no vLLM or no GPU."""
    request, lane = make_whole_request(command), find_lane("native")
    with Host(lane, command.line.variables) as host:
        return prove_on(WholeProof(host, request, deadline, on_step), command, on_change)
