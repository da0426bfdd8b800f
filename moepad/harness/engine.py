"""Starts one rank of a whole vLLM engine in this process, with no server around it."""

import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_kept: list[Any] = []
"""An engine that is collected shuts NCCL down, which waits for ever on its live CUDA graphs."""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def share_one_gpu(rank: int) -> dict[str, Any]:
    """NCCL refuses two ranks on one GPU of one host, so each says that it is a host."""
    os.environ.update(
        LOCAL_RANK="0",
        NCCL_HOSTID=f"moepad-{rank}",
        NCCL_NET="Socket",
        NCCL_IB_DISABLE="1",
        VLLM_ALLREDUCE_USE_SYMM_MEM="0",
        VLLM_ALLREDUCE_USE_FLASHINFER="0",
        VLLM_ROCM_USE_AITER_CUSTOM_AR="0",
    )
    return {"disable_custom_all_reduce": True, "all2all_backend": "allgather_reducescatter"}


def start(rank: int, folder: Path, ranks: int, port: int, settings: Mapping[str, Any]) -> Any:
    """The `LLM` of the checkpoint in `folder`. With fewer GPUs than ranks, all use the first."""
    import torch
    from vllm import LLM

    from moepad.harness.configure import inspect_models_here

    inspect_models_here()
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(ranks),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
    )
    shared = share_one_gpu(rank) if 0 < torch.cuda.device_count() < ranks else {}
    own = {"distributed_executor_backend": "external_launcher", "seed": 0}
    _kept.append(LLM(str(folder), **own | dict(settings) | shared))
    return _kept[-1]
