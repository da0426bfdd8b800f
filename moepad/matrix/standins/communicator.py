"""The collectives that vLLM's naive DP/EP path needs, over gloo."""

from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from moepad.matrix.standins import labels
from moepad.matrix.standins.usage import stand_in

_gloo = stand_in(labels.GLOO)


class GlooCommunicator(DeviceCommunicatorBase):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:
            manager = self.all2all_manager = AgRsAll2AllManager(self.cpu_group)
            for name in ("dispatch", "dispatch_router_logits", "combine"):
                setattr(self, name, getattr(manager, name))

    @_gloo
    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.to("cpu", torch.float32, copy=True).contiguous()
        dist.all_reduce(total, group=self.cpu_group)
        return total.to(tensor)

    @_gloo
    def all_gatherv(self, tensors: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if not isinstance(tensors, torch.Tensor):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in tensors]
        sizes = sizes or [len(tensors)] * self.world_size
        gathered = torch.empty((sum(sizes), *tensors.shape[1:]), dtype=tensors.dtype, device="cpu")
        for rank, part in enumerate(gathered.split_with_sizes(sizes)):
            if rank == self.rank_in_group:
                part.copy_(tensors)
            if len(part):
                dist.broadcast(part.view(torch.uint8), self.ranks[rank], group=self.cpu_group)
        return gathered.to(tensors.device)

    def reduce_scatterv(
        self, tensor: torch.Tensor, dim: int = 0, sizes: list[int] | None = None
    ) -> torch.Tensor:
        sizes = sizes or [len(tensor) // self.world_size] * self.world_size
        mine: torch.Tensor = self.all_reduce(tensor).split(sizes)[self.rank_in_group]
        return mine.clone()
