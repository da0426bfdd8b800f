"""The modular kernel around an empty expert kernel, which leaves only the overhead to measure."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from moepad import cuda_fix, load_fix, rocm_fix
from moepad.harness import modes
from moepad.matrix.job import Job
from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.observe import started
from moepad.shared.settings import DISABLE
from tools.bench import timing
from tools.bench.memory import MemoryCounter


def apply_reports_patch(layer: CaseLayer) -> None:
    """The bug report's suggestion: reallocate the output once the experts have run."""
    kernel = layer.experts.quant_method.moe_kernel.impl
    stock = kernel._finalize

    def finalize(output: Any, fused_out: Any, *args: Any, **kwargs: Any) -> Any:
        if output.shape[-1] != fused_out.shape[-1]:
            output = output.new_empty((output.shape[0], fused_out.shape[-1]))
        return stock(output, fused_out, *args, **kwargs)

    kernel._finalize = finalize


@contextmanager
def _stock_and_fixed(job: Job, rank: int, folder: Path) -> Iterator[tuple[CaseLayer, CaseLayer]]:
    """Two layers in one process: one built before the fixes are installed, and one after."""
    os.environ[DISABLE] = "all"
    with started(job, rank, folder) as (config, device):
        vars(sys.modules["flashinfer"])["trtllm_fp4_block_scale_routed_moe"] = lambda **_: None
        layers = []
        for _ in range(2):
            config.compilation_config.static_forward_context.clear()
            layers.append(CaseLayer(job.case.experts, config, device))
            layers[-1].process()
            os.environ[DISABLE] = ""
            for package in (cuda_fix, rocm_fix, load_fix):
                package.register()
        yield layers[0], layers[1]


def _call(layer: CaseLayer, tokens: int) -> Callable[[], Any]:
    experts, device = layer.experts, layer.device
    routing = (tokens, layer.spec.top_k)
    return functools.partial(
        experts.quant_method.moe_kernel.apply,
        torch.zeros(tokens, experts.moe_config.hidden_dim, dtype=torch.bfloat16, device=device),
        experts.w13_weight,
        experts.w2_weight,
        torch.ones(routing, dtype=torch.float32, device=device),
        torch.zeros(routing, dtype=torch.int32, device=device),
        experts.activation,
        experts.global_num_experts,
        experts.expert_map,
        False,
    )


def time_kernels(
    rank: int, folder: Path, job: Job, sizes: tuple[int, ...], pairs: int
) -> dict[int, Any]:
    """Ours against the report's patch or, on a control, against stock."""
    with _stock_and_fixed(job, rank, folder) as (theirs, ours):
        if not job.case.control:
            apply_reports_patch(theirs)
        return {
            tokens: timing.paired(_call(ours, tokens), _call(theirs, tokens), ours.device, pairs)
            for tokens in sizes
        }


def count_memory(rank: int, folder: Path, job: Job, sizes: tuple[int, ...]) -> dict[str, Any]:
    """On a vLLM that has its own fix, neither variant acts, and both are upstream's."""
    counts: dict[str, Any] = {"ours": {}, "report": {}}
    with _stock_and_fixed(job, rank, folder) as (theirs, ours):
        apply_reports_patch(theirs)
        for name, layer in (("ours", ours), ("report", theirs)):
            for tokens in sizes:
                call = _call(layer, tokens)
                with (
                    modes.step(layer, (tokens,) * job.case.dp),
                    layer.runner._sequence_parallel_context(),
                ):
                    call()  # grows vLLM's workspace, which an engine does once
                    with MemoryCounter() as counter:
                        call()
                counts[name][str(tokens)] = counter.counts
    return counts
