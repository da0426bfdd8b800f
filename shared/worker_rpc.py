"""The worker's side of `collective_rpc("moepad_status")`."""

import functools
import json
import weakref
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

from moepad.shared import fix_log

METHOD = "moepad_status"
_records: "weakref.WeakKeyDictionary[Any, fix_log.EngineRecord]" = weakref.WeakKeyDictionary()


def offer(worker_base: ModuleType) -> None:
    if not hasattr(worker_base, "WorkerBase"):
        return
    base, original = worker_base.WorkerBase, worker_base.WorkerBase.__init__

    @functools.wraps(original)
    def init(worker: Any, *args: Any, **kwargs: Any) -> None:
        original(worker, *args, **kwargs)
        _records[worker] = fix_log.begin_engine()

    base.__init__ = init
    setattr(base, METHOD, worker_status)
    fix_log.listeners += [_stop_refused, _publish_all]


def turn_to_engine(config: Any) -> None:
    """Before a call that may change the engine with this VllmConfig, if its worker is here."""
    for worker, record in _records.items():
        if worker.vllm_config is config:
            fix_log.turn_to(record)


def _raise(refusal: str, *_: Any, **__: Any) -> NoReturn:
    raise fix_log.RefusedError(refusal)


def _stop_refused() -> None:
    """A worker whose weights were refused ends its engine at the next step."""
    for worker, record in _records.items():
        if record.refusal:
            worker.execute_model = functools.partial(_raise, record.refusal)


def _own_status(worker: Any) -> dict[str, Any]:
    parallel = worker.vllm_config.parallel_config
    engines, engine = parallel.data_parallel_size, parallel.data_parallel_rank
    size = parallel.world_size
    if parallel.distributed_executor_backend == "external_launcher":
        size //= engines  # there, the world's size and the worker's rank span all the engines
    place = {"rank": engine * size + worker.rank % size, "workers": engines * size}
    return {**place, "engine": engine, **_records.get(worker, fix_log.engine).snapshot()}


def ranks_store() -> Any:
    from torch.distributed.distributed_c10d import _get_default_store
    from vllm.distributed import get_world_group

    # Under elastic EP, torch's own group spans only one engine.
    stateless = getattr(get_world_group(), "tcp_store_group", None)
    return stateless.store if stateless else _get_default_store()


def _publish(status: dict[str, Any]) -> Any:
    store = ranks_store()
    store.set(f"moepad/{status['rank']}", json.dumps(status))
    return store


def _publish_all() -> None:
    """With an external load balancer no call reaches a peer, so each publishes as it changes."""
    for worker in _records:
        with suppress(Exception):  # a report must never stop a load; the peer then counts as silent
            if worker.vllm_config.parallel_config.data_parallel_size > 1:
                _publish(_own_status(worker))


def worker_status(worker: Any) -> dict[str, Any]:
    """This worker's status and, under `peers`, what the other DP engines' workers last published.

    vLLM returns only one DP engine's answer to a call. So the statuses also go to the ranks' shared
    store. Nothing waits for a peer, which may be in the middle of a step.
    """
    status, peers = _own_status(worker), []
    engines = worker.vllm_config.parallel_config.data_parallel_size
    if engines > 1:
        store, size = _publish(status), status["workers"] // engines
        same_place = range(status["rank"] % size, status["workers"], size)
        keys = [f"moepad/{rank}" for rank in same_place if rank != status["rank"]]
        peers = [json.loads(store.get(key)) for key in keys if store.check([key])]
    return {**status, "peers": peers}
