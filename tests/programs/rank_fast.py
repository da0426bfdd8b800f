"""Run inside a rank by the tests of the tiles that `fast` gives Triton."""

from unittest import mock

import torch

from moepad.harness.oracle import weights
from moepad.harness.turns import Turns
from moepad.matrix.job import Job
from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.observe import started
from moepad.shared import fix_log
from tools.bench.align_shards import FullestRank
from tools.bench.layouts import TOKENS, TimedLayer


def distances(rank, folder, lane):
    """Of one rank's output with `fast` from that without: the mean token's, and the worst."""
    found = []
    for layout in (
        TimedLayer("Qwen3-30B", 4, "fp8-block", False),
        TimedLayer("Qwen3-Next", 8, "fp8-block", False),
    ):
        own, cases = folder / layout.model, layout.variants()
        with started(Job(layout.case, lane, in_turn=True), 0, own) as (_, device):
            stock, fast = (FullestRank(cases[n], own / n, device) for n in ("default", "fast"))
            assert fast.tiles and not stock.tiles
            for tokens in TOKENS:
                inputs = [x.to(device) for x in weights.inputs(layout.case.experts, tokens, 0, 0)]
                ours, theirs = fast(*inputs).float(), stock(*inputs).float()
                errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
                found.append((float(errors.mean()), float(errors.max())))
    return found


def launches(rank, folder, job, hopper=True):
    """The columns and stages of a tile in each GEMM that vLLM's Triton experts launch for a token.

    The kernel itself is stood in, and so are the compiled ops around it.
    """
    from vllm.model_executor.layers.fused_moe import fused_moe
    from vllm.model_executor.layers.fused_moe.experts import triton_moe
    from vllm.platforms import current_platform

    platform, spec = type(current_platform), job.case.experts
    platform.supports_fp8 = lambda *_: True
    platform.get_device_name = lambda *_: "GPU"
    kernel = fused_moe.fused_moe_kernel = mock.MagicMock()
    triton_moe.tl = triton_moe.ops = mock.MagicMock()
    triton_moe.TritonExperts.activation = mock.MagicMock()
    triton_moe.moe_kernel_quantize_input = lambda x, *_, **__: (x, torch.ones(len(x), 1))
    with (
        started(job, rank, folder) as (config, device),
        Turns(config, device, job.case.tp).rank(0),
        mock.patch("moepad.load_fix.reshard.tiles.on_hopper", return_value=hopper),
    ):
        layer = CaseLayer(spec, config, device)
        layer.load()
        layer.process()
        experts, before = layer.experts, list(fix_log.engine.fixes["align-shards"].effects)
        states, scratch = torch.ones(1, spec.hidden, dtype=torch.bfloat16), torch.ones(2**16)
        routes = (torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int32))
        experts.quant_method.moe_kernel.fused_experts.apply(
            *(states, states, experts.w13_weight, experts.w2_weight, *routes, experts.activation),
            *(spec.count, None, torch.ones(1, 1), None, scratch, scratch, None, False),
        )
    given = (call.kwargs for call in kernel.__getitem__.return_value.call_args_list)
    tiles = [(each["BLOCK_SIZE_N"], each["num_stages"]) for each in given]
    return tiles, before, fix_log.engine.fixes["align-shards"].effects
