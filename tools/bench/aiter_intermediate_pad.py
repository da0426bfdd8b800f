"""The zero-fill check against a layer's load, and AITER with and without the pad."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from moepad.harness import modes
from moepad.harness.experts import load_tensor
from moepad.harness.oracle import checkpoint, weights
from moepad.matrix.job import Job
from moepad.matrix.worker.aiter_launches import aiter_launches
from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.observe import started
from moepad.rocm_fix.zero_fill import dirty_tensors
from moepad.shared.aiter_pad import INTERMEDIATE_STEP
from moepad.shared.layers import layer_padding
from moepad.shared.padding import round_down
from tools.bench import timing


def _load(layer: CaseLayer, file: Path) -> None:
    from safetensors import safe_open

    with safe_open(file, "pt") as tensors:
        for key in tensors.offset_keys():
            name, shard_id, expert = key.split(".")
            if hasattr(layer.experts, name):
                load_tensor(layer.experts, name, shard_id, int(expert), tensors.get_tensor(key))


def time_zero_fill(rank: int, folder: Path, job: Job, pairs: int) -> dict[str, Any]:
    """The load is vLLM's allocation, loader and conversion, from a file in the page cache."""
    from safetensors.torch import save_file

    spec, file, samples = job.case.experts, folder / "experts.safetensors", []
    save_file({f"{n}.{s}.{e}": t.clone() for n, s, e, t in checkpoint.separate_experts(spec)}, file)
    with started(job, rank, folder) as (config, device):
        layers: list[CaseLayer] = []

        def load() -> None:
            config.compilation_config.static_forward_context.clear()
            layers.append(CaseLayer(spec, config, device))
            _load(layers[0], file)

        def check() -> None:
            experts = layers[0].experts
            extent = layer_padding(experts.moe_config).intermediate
            dirty_tensors(dict(experts.named_parameters()), extent, interleaved=False)

        for _ in range(pairs + 1):
            loading, checking = timing.seconds(load, device), timing.seconds(check, device)
            samples.append((checking, loading + timing.seconds(layers.pop().process, device)))
    return timing.summary(samples[1:])


def _replayable(call: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """On a GPU, replays the call from a graph, as a server decodes. Python's time would hide the
    kernels'."""
    if device.type != "cuda":
        return call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def time_pad(
    rank: int, folder: Path, job: Job, sizes: tuple[int, ...], pairs: int
) -> dict[int, Any]:
    """The whole layer with 0 declared, against the same with its true pad declared."""
    from vllm._aiter_ops import rocm_aiter_ops

    with started(job, rank, folder) as (config, device):
        layer = CaseLayer(job.case.experts, config, device)
        layer.load()
        layer.process()
        pad = round_down(
            layer_padding(layer.experts.moe_config).intermediate_pad, INTERMEDIATE_STEP
        )
        op, declared = rocm_aiter_ops.fused_moe, {"intermediate_pad": 0}
        rocm_aiter_ops.fused_moe = staticmethod(lambda *args, **kw: op(*args, **kw | declared))

        def call(pad: int, *inputs: Any) -> None:
            declared["intermediate_pad"] = pad
            with modes.step(layer, (len(inputs[0]),)):
                layer.runner(*inputs)

        times = {}
        for tokens in sizes:
            inputs = [part.to(device) for part in weights.inputs(layer.spec, tokens, 0, 0)]
            calls = [functools.partial(call, n, *inputs) for n in (0, pad)]
            with aiter_launches() as launched:  # AITER also compiles now, outside any graph
                for each in calls:
                    each()
            without, with_pad = (_replayable(each, device) for each in calls)
            times[tokens] = timing.paired(without, with_pad, device, pairs)
            times[tokens] |= {"pad": pad, "kernels": list(dict.fromkeys(launched))}
        return times
