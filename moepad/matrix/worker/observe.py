"""What one rank of a case does, in a process of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from moepad.matrix import compat
from moepad.matrix.job import BEFORE_RELOAD, Job, Observation, Output
from moepad.matrix.oracle import reference, weights
from moepad.matrix.process.groups import RankError
from moepad.matrix.worker import engine
from moepad.matrix.worker.layer import Layer
from moepad.matrix.worker.modes import MODES, Call
from moepad.shared import ledger
from moepad.shared.aiter_pad import INTERMEDIATE_STEP, hidden_live_rows
from moepad.shared.dirty import dirty_allocator
from moepad.shared.layers import layer_padding
from moepad.shared.padding import round_down


def _watch_aiter(job: Job, layer: Layer, seen: Observation) -> None:
    from vllm._aiter_ops import rocm_aiter_ops

    op = rocm_aiter_ops.fused_moe

    def fused_moe(*args: Any, **kwargs: Any) -> Any:
        extent = layer_padding(layer.experts.moe_config).intermediate
        if job.declare_pad:
            kwargs["intermediate_pad"] = round_down(extent.pad, INTERMEDIATE_STEP)
        seen.hidden_rows = hidden_live_rows(kwargs["intermediate_pad"], extent)
        seen.pads.add((kwargs["hidden_pad"], kwargs["intermediate_pad"]))
        return op(*args, **kwargs)

    rocm_aiter_ops.fused_moe = staticmethod(fused_moe)


@contextmanager
def started(job: Job, rank: int, folder: Path) -> Iterator[tuple[Any, torch.device]]:
    """This lane's vLLM, with the plugins loaded. Yields the VllmConfig and the device."""
    if not job.lane.real:
        from moepad.matrix.standins.install import install

        install(job.case.vendor, gpu=bool(job.lane.gpus), mended_aiter=job.mended_aiter)
    with engine.worker(job.case, job.lane, rank, folder) as worker, torch.no_grad():
        yield worker


def run_batches(job: Job, layer: Layer, mode: str, call: Call, run: int = 0) -> Iterator[Output]:
    dp_rank = layer.config.parallel_config.data_parallel_rank
    for batch, tokens in enumerate(job.case.batches):
        if 0 in tokens and mode not in ("eager", "read-back"):
            continue  # vLLM compiles and captures no empty batch
        states, logits = weights.inputs(job.case.experts, tokens[dp_rank], batch, dp_rank)
        output = call(states.to(layer.device), logits.to(layer.device), tokens)
        yield Output(mode, run, batch, dp_rank, output.float().cpu().numpy())


def _exercise(job: Job, layer: Layer, seen: Observation) -> None:
    if job.reads_back:
        from moepad.matrix.worker.read_back import read_back

        seen.weights_digest = layer.weights_digest()
        seen.outputs += run_batches(job, layer, "read-back", read_back(job.case, layer))
        return
    if job.case.reload:
        seen.outputs += run_batches(job, layer, BEFORE_RELOAD, MODES["eager"](layer))
        with dirty_allocator():
            layer.reload()
    for mode in job.modes:
        call = MODES[mode](layer)
        for run in range(job.repeat if mode == "eager" else 1):
            seen.outputs += run_batches(job, layer, mode, call, run)


def observe(rank: int, folder: Path, job: Job) -> Observation:
    seen = Observation()
    try:
        with started(job, rank, folder) as (config, device):
            seen.unsupported = compat.missing_feature(job.case)
            if seen.unsupported:
                return seen
            seen.stage = "build"
            layer = Layer(job.case.experts, config, device)
            seen.stage = "load"
            layer.load()
            seen.stage = "process"
            layer.process()
            seen.stage, seen.kernel = "run", layer.kernel()
            _watch_aiter(job, layer, seen)
            _exercise(job, layer, seen)
            seen.stage = "done"
    except Exception as error:
        raise RankError(seen) from error
    finally:
        seen.ledger = ledger.snapshot()
        if not job.lane.real:
            from moepad.matrix.standins.usage import used

            seen.stand_ins = set(used)
    return seen


def expected(rank: int, folder: Path, job: Job) -> dict[tuple[int, int], Any]:
    """The reference's output for each (batch, DP rank)."""
    case, device = job.case, engine.lane_device(job.lane, rank)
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
