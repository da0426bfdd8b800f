"""Brings up vLLM's configuration and process groups in one rank, as a worker does."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from moepad.harness import compat, configure
from moepad.harness.configure import lane_device
from moepad.harness.oracle import checkpoint, weights
from moepad.harness.spec import Case
from moepad.matrix.job import Job


def case_config(case: Case, rank: int, folder: Path) -> Any:
    from vllm.config import CompilationConfig

    table = checkpoint.model_config(case.experts)
    if table["num_attention_heads"] % case.tp:
        table |= {"num_attention_heads": case.tp, "num_key_value_heads": case.tp}
        table["vocab_size"] = 64 * case.tp
    # The case is about the experts, so TP must not cut the attention's FP8 blocks as well.
    if "head_dim" in table:
        table["head_dim"] = max(table["head_dim"], case.experts.encoding.rows)
    checkpoint.write_config(folder, table)
    settings = {"moe": {"activation": "mxfp8"}} if case.mxfp8 else None
    model = configure.model_config(folder, settings=settings, dtype="bfloat16")
    vllm_config = configure.vllm_config(
        model,
        configure.parallel_config(case.tp, case.dp, case.ep, data_parallel_rank=rank // case.tp),
        case.backend,
        weights.LORA_RANK * case.lora,
        compilation_config=CompilationConfig(custom_ops=["none"]),
    )
    if compat.A4W4_VARIABLE in case.env:
        model.hf_config.model_type = "deepseek_v41"  # vLLM allows the opt-in for no other
    return vllm_config


@contextmanager
def worker(job: Job, rank: int, folder: Path) -> Iterator[tuple[Any, torch.device]]:
    """Yields the VllmConfig and this rank's device. The case's ranks share `folder`."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker.workspace import init_workspace_manager

    load_general_plugins()
    case, device = job.case, lane_device(job.lane, rank)
    config = case_config(case, rank, folder / f"model-{rank}")
    if not job.in_turn:
        # Outside the config's context, where vLLM would pick a TCP port for DP over this file.
        store, backend = f"file://{folder}/store", current_platform.dist_backend
        distributed.init_distributed_environment(
            case.ranks, rank, store, device.index or 0, backend
        )
    with set_current_vllm_config(config):
        if not job.in_turn:
            distributed.initialize_model_parallel(case.tp)
        init_workspace_manager(device)
        yield config, device
