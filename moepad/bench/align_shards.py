"""One rank of a real layer on real kernels: stock's fallback, our padding, and the alternatives."""

import fcntl
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from moepad.matrix.job import Job
from moepad.matrix.oracle import checkpoint, weights
from moepad.matrix.worker import modes
from moepad.matrix.worker.layer import Layer, load_tensor
from moepad.matrix.worker.observe import started
from moepad.matrix.worker.turns import Turns
from moepad.shared.patching import rebind
from moepad.shared.plan import columns_of, padded_width
from moepad.shared.settings import ALIGN
from moepad.shared.state import state_of

ROUNDS, REPLAYS = 15, 10
Replay = Callable[[], None]


def _first_rank(job: Job, config: Any, device: torch.device, variant: str) -> Layer:
    """Every expert has the same weights, which a kernel cannot tell."""
    spec, tp = job.case.experts, job.case.tp
    if variant == "widened":
        group = spec.encoding.unit
        width = padded_width(columns_of(spec.intermediate, tp, 0, group), group)
        spec = replace(spec, intermediate=tp * width)
    os.environ[ALIGN] = "fast" if variant == "fast" else "needed"
    config.parallel_config.enable_expert_parallel = variant == "ep"
    config.compilation_config.static_forward_context.clear()
    config.compilation_config.static_all_moe_layers.clear()
    layer = Layer(spec, config, device)
    expert = weights.Expert(*(part.to(device) for part in weights.expert(spec, 0)))
    for name, shard_id, tensor in checkpoint.expert_tensors(expert):
        for index in range(spec.count):
            load_tensor(layer.experts, name, shard_id, index, tensor)
    layer.process()
    layer.experts.moe_config.skip_final_all_reduce = True
    return layer


def _captured(layer: Layer, tokens: int) -> Replay:
    inputs = [part.to(layer.device) for part in weights.inputs(layer.spec, tokens, 0, 0)]
    with modes.step(layer, (tokens,)):
        layer.runner(*inputs)
    graph = torch.cuda.CUDAGraph()
    with modes.step(layer, (tokens,)), torch.cuda.graph(graph):
        layer.runner(*inputs)
    return lambda kept=(inputs, layer): graph.replay()  # type: ignore[misc]


def _tilings(layer: Layer, tokens: int) -> list[dict[str, int]]:
    """The Triton configurations to choose among. A step along K may not span two scales."""
    experts = layer.experts
    step = getattr(experts, "group_size", None) or experts.weight_block_size[1]
    rows = (16,) if tokens <= 256 else (64, 128)
    common = {"GROUP_SIZE_M": 1, "SPLIT_K": 1, "num_warps": 4, "num_stages": 3}
    return [
        {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": n, "BLOCK_SIZE_K": k, **common}
        for m in rows
        for n in (32, 64, 128)
        for k in dict.fromkeys((32, step))
    ]


def _microseconds(replay: Replay) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(REPLAYS):
        replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / REPLAYS


def _alternate(replays: dict[str, Replay]) -> dict[str, float]:
    rounds = [
        {name: _microseconds(replay) for name, replay in replays.items()} for _ in range(ROUNDS)
    ]
    return {name: statistics.median(each[name] for each in rounds) for name in replays}


def _wait_for_all(rank: int, folder: Path, count: int) -> None:
    (folder / f"ready-{rank}").touch()
    while len(list(folder.glob("ready-*"))) < count:
        time.sleep(0.2)


def time_layer(rank: int, folder: Path, jobs: list[Job], sizes: tuple[int, ...]) -> dict[str, Any]:
    """Each process compiles for its own job, side by side. Then they are timed one at a time."""
    from vllm.model_executor.layers.fused_moe import override_config
    from vllm.utils import import_utils
    from vllm.v1.worker.workspace import current_workspace_manager

    job, found = jobs[rank], dict[str, Any](kernels={}, bytes={}, us={})
    # Humming takes any size, so where vLLM prefers it there is no fallback to compare with.
    if has_humming := getattr(import_utils, "has_humming", None):
        rebind("has_humming", has_humming, lambda: False)
    with (
        started(job, 0, folder / str(rank)) as (config, device),
        Turns(config, device, job.case.tp).rank(0),
    ):
        # Once and for all: a graph would keep the address of a workspace that has grown since.
        current_workspace_manager().get_simultaneous(((2**31,), torch.uint8))
        replays: dict[int, dict[str, Replay]] = {tokens: {} for tokens in sizes}
        tunings: dict[int, list[Replay]] = {tokens: [] for tokens in sizes}
        for variant in ("ep", "widened", "fast", "stock"):
            layer = _first_rank(job, config, device, variant)
            found["kernels"][variant] = layer.kernel().partition(",")[0]
            found["bytes"][variant] = sum(p.nbytes for p in layer.experts.parameters())
            if variant == "fast":
                found["acts"] = bool(state_of(layer.experts.moe_config).resharded_by)
            for tokens in sorted(sizes, reverse=True):
                replays[tokens][variant] = _captured(layer, tokens)
                for tiling in _tilings(layer, tokens) if variant == "stock" else ():
                    with override_config(tiling):
                        tunings[tokens].append(_captured(layer, tokens))
        _wait_for_all(rank, folder, len(jobs))
        with open(folder / "gpu", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for tokens in sizes:
                best = min(
                    [replays[tokens]["stock"], *tunings[tokens]],
                    key=lambda r: min(_microseconds(r) for _ in range(3)),
                )
                found["us"][tokens] = _alternate(replays[tokens] | {"tuned": best})
    return found
