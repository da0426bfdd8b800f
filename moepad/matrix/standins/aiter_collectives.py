"""AITER's all-reduce, as it is left on a number of ranks that it has no kernel for."""

from typing import Any

from moepad.matrix.standins import labels
from moepad.matrix.standins.usage import provide, require, used

_SUPPORTED_RANKS = (2, 4, 6, 8)


class CustomAllreduce:
    """AITER's constructor returns early there, before it has set `world_size` or anything else."""

    def __init__(self, group: Any, device: Any, **options: Any) -> None:
        used.add(labels.AITER_ALL_REDUCE)
        require(group.size() not in _SUPPORTED_RANKS, "not modelled: an all-reduce that works")
        self.disabled = True


def install() -> None:
    provide("aiter.dist.device_communicators.custom_all_reduce", CustomAllreduce=CustomAllreduce)
