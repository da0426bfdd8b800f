"""Shows, before a layer serves, that its ranks together hold each column once.

Each resharding rank leaves its columns in the store that the ranks started from, and later reads
the others'. That is no collective, so a rank without the wheel cannot hang it, and a rank that
reshards nothing never waits.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from moepad.shared import fix_log
from moepad.shared.layers import engine_setting, live_columns, logical_intermediate
from moepad.shared.protocols import MoEConfig
from moepad.shared.settings import Guard, Settings
from moepad.shared.state import state_of
from moepad.shared.worker_rpc import ranks_store

PATIENCE = 90.0
"""Seconds that a rank with its weights loaded waits for another merely to have built the layer."""
_WHILE_PROVING = 1800.0
_CURE = "Give every node the same vllm-moepad and the same VLLM_MOEPAD_* and VLLM_PLUGINS settings"


def _keys(ranks: int, name: str, columns: range) -> dict[int, str]:
    """Leaves this rank's columns, and returns where every rank's will be, by global rank."""
    import torch.distributed as dist
    from vllm.distributed import get_ep_group, get_tp_group

    if ranks == 1 or not dist.is_initialized() or dist.get_world_size() < ranks:
        return {}  # no other process holds a shard
    group = get_tp_group() if get_tp_group().world_size == ranks else get_ep_group()
    store = ranks_store()
    count = store.add(f"moepad/{name}/{group.rank}", 1)  # a draft model may use the name again
    keys = {rank: f"moepad/{name}/{rank}/{count}" for rank in group.ranks}
    store.set(keys[group.rank], f"{columns.start} {columns.stop}")
    return keys


def tell_of_stock_columns(config: MoEConfig, name: str) -> None:
    """Tells the other ranks that this one keeps stock vLLM's columns, so that a rank which reshards
    the layer can refuse without waiting."""
    with suppress(Exception):
        _keys(config.tp_size, name, live_columns(config))


def _cover_check(
    subject: str, keys: dict[int, str], logical: int, whose: str
) -> Callable[[], None]:
    """What it returns raises unless the ranks' columns add up to the checkpoint's."""
    patience = engine_setting("parallel_config.distributed_timeout_seconds") or (
        _WHILE_PROVING if Settings.from_env().guard is Guard.PROVE else PATIENCE
    )

    def require_cover() -> None:
        if not keys:
            return
        store, end = ranks_store(), time.monotonic() + patience
        while silent := [rank for rank, key in keys.items() if not store.check([key])]:
            if time.monotonic() > end:
                raise fix_log.RefusedError(
                    f"moepad: {subject}: this rank moved {whose} columns, but rank "
                    f"{', '.join(map(str, silent))} did not say within {patience:g} s which it "
                    f"holds, so it may hold others. {_CURE}. If that rank is only slow to start, "
                    "raise --distributed-timeout-seconds."
                )
            time.sleep(0.05)
        held = {rank: tuple(map(int, store.get(key).split())) for rank, key in keys.items()}
        starts, stops = zip(*sorted(held.values()), strict=True)
        if (*starts, logical) != (0, *stops):
            words = ", ".join(f"rank {rank} has {a} to {b}" for rank, (a, b) in held.items())
            raise fix_log.RefusedError(
                f"moepad: {subject}: the ranks do not hold each of {whose} {logical} columns once: "
                f"{words}. {_CURE}."
            )

    return require_cover


def tell_of_columns(config: MoEConfig, name: str) -> Callable[[], None]:
    """Tells the other ranks which of the routed experts' columns this one holds. Returns the check
    of the cover."""
    keys = _keys(config.tp_size, name, live_columns(config))
    subject = f"{state_of(config).resharded_by}: {name}"
    return _cover_check(subject, keys, logical_intermediate(config), "the experts'")


def when_loaded(
    fix_id: str, name: str, logical: int, columns: range, effect: str
) -> Callable[[], None]:
    """What to call when a layer that TP alone cuts gets its first tensor. It checks the
    cover, and logs the effect."""
    from vllm.distributed import get_tensor_model_parallel_world_size

    keys = _keys(get_tensor_model_parallel_world_size(), name, columns)
    require_cover = cache(_cover_check(f"{fix_id}: {name}", keys, logical, "the layer's"))

    def note() -> None:
        require_cover()
        fix_log.took_effect(fix_id, name, effect)

    return note
