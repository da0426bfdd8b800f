"""What one rank of a case does, in a process of its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch

from moepad.guard.verdict import judge_built
from moepad.harness import compat
from moepad.harness.configure import lane_device
from moepad.harness.modes import MODES, Call
from moepad.harness.oracle import reference, weights
from moepad.harness.process.groups import RankError
from moepad.harness.spec import Case
from moepad.harness.turns import OwnRank, Ranks, Turns
from moepad.matrix import compare
from moepad.matrix.job import BEFORE_RELOAD, Job, Observation, Output
from moepad.matrix.standins import usage
from moepad.matrix.worker import engine
from moepad.matrix.worker.aiter_launches import aiter_launches
from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.lora import with_adapter
from moepad.shared import fix_log
from moepad.shared.aiter_pad import INTERMEDIATE_STEP, hidden_live_rows
from moepad.shared.dirty import dirty_allocator
from moepad.shared.layers import layer_padding
from moepad.shared.padding import round_down


def _watch_aiter(job: Job, layers: list[CaseLayer], seen: Observation) -> None:
    from vllm._aiter_ops import rocm_aiter_ops
    from vllm.distributed import get_world_group

    op = rocm_aiter_ops.fused_moe

    @wraps(op)
    def fused_moe(*args: Any, **kwargs: Any) -> Any:
        layer = layers[get_world_group().rank if job.in_turn else 0]
        extent = layer_padding(layer.experts.moe_config).intermediate
        if job.declare_pad:
            kwargs["intermediate_pad"] = round_down(extent.pad, INTERMEDIATE_STEP)
        hidden = hidden_live_rows(kwargs["intermediate_pad"], extent)
        seen.hidden_rows = max(seen.hidden_rows, hidden)
        seen.pads.add((kwargs["hidden_pad"], kwargs["intermediate_pad"]))
        with aiter_launches() as launched:
            output = op(*args, **kwargs)
        seen.aiter_kernels.update((name, len(output)) for name in launched)
        return output

    rocm_aiter_ops.fused_moe = staticmethod(fused_moe)


@contextmanager
def started(job: Job, rank: int, folder: Path) -> Iterator[tuple[Any, torch.device]]:
    """This lane's vLLM, with the plugins loaded. Yields the VllmConfig and the device."""
    if not job.lane.real:
        from moepad.matrix.standins.install import install

        install(job.case.vendor, gpu=bool(job.lane.gpus), mended_aiter=job.mended_aiter)
    with engine.worker(job, rank, folder) as worker, torch.no_grad():
        yield worker


def _run_ranks(
    job: Job, ranks: Ranks, layers: list[CaseLayer], mode: str, calls: list[Call], run: int = 0
) -> Iterator[Output]:
    def call(batch: int, tokens: tuple[int, ...], place: int) -> Output:
        layer = layers[place]
        dp_rank = layer.config.parallel_config.data_parallel_rank
        states, logits = weights.inputs(job.case.experts, tokens[dp_rank], batch, dp_rank)
        output = calls[place](states.to(layer.device), logits.to(layer.device), tokens)
        whole = Output(mode, run, batch, dp_rank, output.float().cpu().numpy())
        if job.expected is None:
            return whole
        return replace(whole, values=None, summary=compare.summarise(whole, job.expected))

    for batch, tokens in enumerate(job.case.batches):
        if 0 not in tokens or mode in ("eager", "read-back"):  # vLLM compiles no empty batch
            # Ranks in turn all get the same sum, so one of each TP group speaks for it.
            yield from ranks.together(partial(call, batch, tokens))[:: job.case.tp]


def run_batches(
    job: Job, layer: CaseLayer, mode: str, call: Call, run: int = 0
) -> Iterator[Output]:
    return _run_ranks(job, OwnRank(), [layer], mode, [call], run)


def _exercise(job: Job, ranks: Ranks, layers: list[CaseLayer], seen: Observation) -> None:
    case = job.case
    adapters: list[Callable[[Call], Call]] = []
    if case.lora and not job.reads_back:
        adapters = ranks.each(lambda place: with_adapter(case, layers[place]))

    def make_call(mode: str, place: int) -> Call:
        if job.reads_back:
            from moepad.matrix.worker.read_back import read_back

            call: Call = read_back(case, layers[place])
            return call
        call = MODES[mode](layers[place])
        return adapters[place](call) if adapters else call

    if job.reads_back:
        seen.weights_digest = "".join(layer.weights_digest() for layer in layers)
    if case.reload:
        calls = ranks.each(partial(make_call, "eager"))
        seen.outputs += _run_ranks(job, ranks, layers, BEFORE_RELOAD, calls)
        with dirty_allocator():
            ranks.each(lambda place: layers[place].reload())
    for mode in job.modes:
        calls = ranks.each(partial(make_call, mode))
        for run in range(job.repeat if mode == "eager" else 1):
            seen.outputs += _run_ranks(job, ranks, layers, mode, calls, run)


def _run_part(case: Case, folder: Path, seen: Observation) -> Any:
    from vllm.plugins import load_general_plugins

    from moepad.matrix.standins.install import install
    from moepad.matrix.worker import parts

    install(case.vendor)
    load_general_plugins()
    try:
        with torch.no_grad():
            return parts.run(case, folder, seen)
    except Exception as error:
        seen.unsupported = compat.missing_by_error(case, error)
        if not seen.unsupported:
            raise
        return None


def observe(rank: int, folder: Path, job: Job) -> Observation:
    seen = Observation()
    try:
        if job.case.part:
            seen.outputs.append(Output("eager", 0, 0, 0, _run_part(job.case, folder, seen)))
            return seen
        with started(job, rank, folder) as (config, device):
            seen.unsupported = compat.missing_feature(job.case)
            if seen.unsupported:
                return seen
            case, seen.stage = job.case, "build"
            ranks: Ranks = Turns(config, device, case.tp, case.dp) if job.in_turn else OwnRank()
            layers = ranks.each(lambda _: CaseLayer(case.experts, config, device))
            seen.unsupported = compat.missing_padding(case, layers[0].experts)
            if seen.unsupported:
                return seen
            seen.guard = ranks.each(lambda place: judge_built(config, layers[place].runner))
            seen.stage = "load"
            ranks.each(lambda place: layers[place].load())
            seen.stage = "process"
            ranks.each(lambda place: layers[place].process())
            if case.saved:
                layers = ranks.each(lambda n: layers[n].through_saved_shards(folder / "shards"))
            seen.stage, seen.kernel = "run", layers[0].kernel()
            _watch_aiter(job, layers, seen)
            _exercise(job, ranks, layers, seen)
            seen.stage = "done"
    except Exception as error:
        seen.unsupported = compat.missing_by_error(job.case, error)
        seen.no_stand_in = usage.blame(job.case, error)
        raise RankError(seen) from error
    finally:
        seen.status = fix_log.engine.snapshot()
        if not job.lane.real:
            seen.stand_ins = set(usage.used)
    return seen


def expected(rank: int, folder: Path, job: Job) -> dict[tuple[int, int], Any]:
    """The reference's output for each (batch, DP rank)."""
    if job.case.part:
        plain, seen = replace(job.case, tp=1, dp=1, pp=1, ep=False, reload=False), Observation()
        try:
            return {(0, 0): _run_part(plain, folder, seen)}
        except Exception as error:
            seen.no_stand_in = usage.blame(job.case, error)
            raise RankError(seen) from error
    case, device = job.case, lane_device(job.lane, rank)
    counts = {
        (batch, dp_rank): count
        for batch, tokens in enumerate(case.batches)
        for dp_rank, count in enumerate(tokens)
    }
    inputs = [weights.inputs(case.experts, count, *key) for key, count in counts.items()]
    states, logits = (torch.cat(column).to(device) for column in zip(*inputs, strict=True))
    outputs = reference.moe(case.experts, states, logits, case.lora).cpu()
    parts = outputs.split_with_sizes(list(counts.values()))
    return {key: part.numpy() for key, part in zip(counts, parts, strict=True)}
