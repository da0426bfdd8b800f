"""The worker's side of `collective_rpc("moepad_status")`."""

import json
from types import ModuleType
from typing import Any

from moepad.shared import ledger

METHOD = "moepad_status"


def offer(worker_base: ModuleType) -> None:
    if hasattr(worker_base, "WorkerBase"):
        setattr(worker_base.WorkerBase, METHOD, worker_status)


def worker_status(worker: Any) -> dict[str, Any]:
    """This worker's ledger and, under `peers`, what the other DP engines' workers last answered.

    vLLM sends a call to every DP engine but returns only the first one's answer. So answers also
    go to the ranks' shared store, where the next call finds them. Nothing waits for a peer, which
    may be in the middle of a step.
    """
    parallel = worker.vllm_config.parallel_config
    total = parallel.world_size * parallel.data_parallel_size
    first = parallel.data_parallel_rank * parallel.world_size
    status = {"rank": first + worker.rank, "workers": total, **ledger.snapshot()}
    peers = []
    if parallel.data_parallel_size > 1:
        from torch.distributed.distributed_c10d import _get_default_store

        store = _get_default_store()
        store.set(f"moepad/{status['rank']}", json.dumps(status))
        same_place = range(worker.rank, total, parallel.world_size)
        keys = [f"moepad/{rank}" for rank in same_place if rank != status["rank"]]
        peers = [json.loads(store.get(key)) for key in keys if store.check([key])]
    return {**status, "peers": peers}
