"""Runs the benchmark of the slowest rank on the CPU, where no kernel runs and no time is taken."""

from unittest import mock

import torch

from moepad.harness.lanes import CPU
from tools.bench import align_shards, cold, layouts


def with_a_counting_clock(rank, folder, layout):
    """A call takes as many microseconds as it has experts with a token, and a byte takes one.

    Under tiles of 64 columns, it counts none.
    """
    from vllm.model_executor.layers.fused_moe import get_config

    ran, top_k = [], layout.case.experts.top_k

    def capture(_, call):
        ran.clear()
        call()
        counts = ran and (get_config() or {}).get("BLOCK_SIZE_N") != 64
        return ran[0].layer.experts.moe_config.num_local_experts if counts else 0

    def microseconds(held, target, values):
        used = (logits.topk(top_k).indices.unique() for logits in values)
        return torch.tensor([100.0 + (ids < held).sum() for ids in used])

    align_shards.FullestRank.__call__ = lambda own, *_: ran.append(own)
    align_shards._profiler = mock.MagicMock()
    align_shards.TimedBatch.profile = lambda *_: {}
    align_shards.TOKENS, align_shards.PROFILED = (1, 8), (1,)
    cold.ColdGraphs = type("Graphs", (), {"capture": capture, "__init__": lambda *_: None})
    cold.microseconds, cold.bytes_per_microsecond = microseconds, lambda _: 1.0
    layouts.MODELS[layout.model] = (256, 384, 32, top_k)
    return align_shards.time_layer(rank, folder, [layout], CPU)
