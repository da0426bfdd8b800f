"""vLLM's CPU worker, with plain torch for the compiled CPU ops that the official wheel lacks."""

import os
from typing import Any

import torch
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager

from moepad.harness.poison import poisoned
from moepad.matrix.standins import cpu_batches, cutlass_experts, triton_experts
from moepad.matrix.standins.cpu_server import VENDOR
from moepad.matrix.standins.install import install


def store(
    keys: Any, values: Any, key_cache: Any, value_cache: Any, slots: Any, *_: Any, **__: Any
) -> None:
    """Caches are blocks x heads x block size x head size."""
    block_size, live = key_cache.shape[2], (slots[: len(keys)] >= 0).nonzero().flatten()
    for new, cache in ((keys, key_cache), (values, value_cache)):
        cache[slots[live] // block_size, :, slots[live] % block_size] = new[live]


def attend(
    *, query: Any, key_cache: Any, value_cache: Any, output: Any, query_start_loc: Any,
    seq_lens: Any, scale: float, sliding_window: Any, block_table: Any, s_aux: Any,
    causal: bool = True, **_: Any,
) -> None:  # fmt: skip
    """With grouped heads, a sliding window and gpt-oss's sinks."""
    heads, block_size = query.shape[1], key_cache.shape[2]
    # Older releases pass the tokens that may be seen (behind, ahead); -1 means all.
    window = sliding_window[0] + 1 if isinstance(sliding_window, tuple) else sliding_window
    for request, length in enumerate(seq_lens.tolist()):
        span = slice(int(query_start_loc[request]), int(query_start_loc[request + 1]))
        past = torch.arange(length)
        keys, values = (
            cache[block_table[request, past // block_size], :, past % block_size]
            .float()
            .repeat_interleave(heads // cache.shape[1], 1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[span].float(), keys) * scale
        distance = past[length - scores.shape[1] :, None] - past
        unseen = ((distance < 0) & causal) | (distance.abs() >= (window if window > 0 else length))
        scores = scores.masked_fill(unseen, -torch.inf)
        sinks = torch.full((heads,), -torch.inf) if s_aux is None else s_aux.float()
        sinks = sinks[:, None, None].expand(-1, scores.shape[1], 1)
        shares = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        output[span] = torch.einsum("hqk,khd->qhd", shares, values)


class StandInWorker(CPUWorker):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        vars(torch.ops._C)["init_cpu_memory_env"] = lambda nodes: None
        vars(cpu_attn.ops).update(
            cpu_attn_get_scheduler_metadata=lambda **_: None,
            cpu_attn_reshape_and_cache=store,
            cpu_attention_with_kv_cache=attend,
        )
        cpu_batches.install()
        triton_experts.install()
        cutlass_experts.install()
        install("amd" if os.environ[VENDOR] == "amd" else "nvidia")
        super().__init__(*args, **kwargs)
        init_workspace_manager(torch.device("cpu"))

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        with poisoned(torch.device("cpu")):
            return super().execute_model(*args, **kwargs)
