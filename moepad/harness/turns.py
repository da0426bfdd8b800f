"""Every rank of a layout in one process, one after the other, so that one GPU is enough.

Each rank has vLLM's own layer, weights and kernels. Only the collectives differ: a rank cannot wait
for one that has not run yet. So a call is repeated. Each round records what every rank gives to the
first collective whose result is not yet known, and later rounds get that result.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar
from unittest import mock

import torch
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.forward_context import get_forward_context

T = TypeVar("T")


class Ranks(Protocol):
    """The ranks that this process runs, by their place in it."""

    def each(self, work: Callable[[int], T]) -> list[T]:
        """Runs work that has no collectives on each rank."""

    def together(self, work: Callable[[int], T]) -> list[T]:
        """Runs a layer's call on each rank. The call may be made more than once."""


class OwnRank:
    """A process that is one rank, and has real collectives."""

    def each(self, work: Callable[[int], T]) -> list[T]:
        return [work(0)]

    together = each


class _Rounds:
    def __init__(self) -> None:
        self.known: list[dict[int, torch.Tensor]] = []
        self.next: dict[int, torch.Tensor] = {}
        self._step: object = None
        self._position = 0

    def exchange(
        self, rank: int, members: list[int], mine: torch.Tensor
    ) -> list[torch.Tensor] | None:
        """What each member gives to this collective, or None until that is known."""
        if (step := get_forward_context()) is not self._step:
            self._step, self._position = step, 0
        position, self._position = self._position, self._position + 1
        if position < len(self.known):
            return [self.known[position][member] for member in members]
        if position == len(self.known):
            self.next[rank] = mine.clone()
        return None


class _Communicator(DeviceCommunicatorBase):  # type: ignore[misc]
    def __init__(self, group: Any, rounds: _Rounds) -> None:
        self.ranks, self.world_size = group.ranks, group.world_size
        self.rank_in_group = group.rank_in_group
        self._given = partial(rounds.exchange, group.rank, group.ranks)

    def use_all_gather(self, cpu_group: Any) -> None:
        with mock.patch.object(parallel_state, "in_the_same_node_as", return_value=[True]):
            manager = self.all2all_manager = AgRsAll2AllManager(cpu_group)
        for name in ("dispatch", "dispatch_router_logits", "combine"):
            setattr(self, name, getattr(manager, name))

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.stack(self._given(tensor) or [tensor]).sum(0, dtype=torch.float32).to(tensor)

    def all_gather(self, tensor: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return torch.cat(self._given(tensor) or [tensor] * self.world_size, dim)

    def reduce_scatter(self, tensor: torch.Tensor, dim: int = -1) -> torch.Tensor:
        mine: torch.Tensor = self.all_reduce(tensor).chunk(self.world_size, dim)[self.rank_in_group]
        return mine.contiguous()

    def all_gatherv(self, tensors: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if not isinstance(tensors, torch.Tensor):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in tensors]
        if given := self._given(tensors):
            return torch.cat(given)
        rows = sum(sizes) if sizes else len(tensors) * self.world_size
        return tensors.new_zeros((rows, *tensors.shape[1:]))

    def reduce_scatterv(
        self, tensor: torch.Tensor, dim: int = 0, sizes: list[int] | None = None
    ) -> torch.Tensor:
        sizes = sizes or [len(tensor) // self.world_size] * self.world_size
        mine: torch.Tensor = self.all_reduce(tensor).split_with_sizes(sizes)[self.rank_in_group]
        return mine.clone()


class _Group(parallel_state.GroupCoordinator):  # type: ignore[misc]
    def __init__(
        self, rank: int, members: list[int], device: torch.device, rounds: _Rounds
    ) -> None:
        self.rank, self.ranks, self.world_size = rank, members, len(members)
        self.rank_in_group, self.local_rank = members.index(rank), 0
        self.device, self.device_index, self.unique_name = device, device.index, "in-turn"
        # With no backend, so it can only say its size and this rank's place.
        self.cpu_group = self.device_group = torch.distributed.ProcessGroup(
            torch._C._distributed_c10d.HashStore(), self.rank_in_group, self.world_size
        )
        self.use_custom_op_call = self.use_cpu_custom_send_recv = False
        self.mq_broadcaster = None
        self.device_communicator = _Communicator(self, rounds)


class Turns:
    """Ranks are numbered as in vLLM: DP outermost, then PP, then PCP, then TP."""

    def __init__(
        self,
        config: Any,
        device: torch.device,
        tp: int = 1,
        dp: int = 1,
        pcp: int = 1,
        pp: int = 1,
    ) -> None:
        self._config, self._rounds, self.count = config, _Rounds(), dp * pp * pcp * tp
        self._groups: list[dict[str, Any]] = []
        self._layers: list[tuple[dict[str, Any], list[str]]] = [({}, []) for _ in range(self.count)]
        grid = torch.arange(self.count, device="cpu").view(dp, pp, pcp, tp)
        self._stages: list[list[int]] = grid.transpose(0, 1).flatten(1).tolist()
        for rank, (d, p, c, t) in enumerate((grid >= 0).nonzero().tolist()):
            members = {
                "_WORLD": grid,
                "_EP": grid[:, p],
                "_DP": grid[:, p, c, t],
                "_PP": grid[d, :, c, t],
                "_PCP": grid[d, p, :, t],
                "_TP": grid[d, p, c],
                "_ETP": grid[d, p, c],
                "_DCP": grid[d, p, c, t],
            }
            self._groups.append(
                {
                    name: _Group(rank, own.flatten().tolist(), device, self._rounds)
                    for name, own in members.items()
                }
            )
            with self.rank(rank):
                experts = self._groups[rank]["_EP"]
                experts.device_communicator.use_all_gather(experts.cpu_group)

    @contextmanager
    def rank(self, rank: int) -> Iterator[None]:
        groups, compilation = self._groups[rank], self._config.compilation_config
        self._config.parallel_config.data_parallel_rank = groups["_DP"].rank_in_group
        compilation.static_forward_context, compilation.static_all_moe_layers = self._layers[rank]
        before = {name: vars(parallel_state).get(name) for name in (*groups, "_NODE_COUNT")}
        vars(parallel_state).update(groups, _NODE_COUNT=1)
        try:
            yield
        finally:
            vars(parallel_state).update(before)

    def _on(self, ranks: Iterable[int], work: Callable[[int], T]) -> list[T]:
        results = []
        for rank in ranks:
            with self.rank(rank):
                results.append(work(rank))
        return results

    def each(self, work: Callable[[int], T]) -> list[T]:
        return self._on(range(self.count), work)

    def _in_rounds(self, ranks: list[int], work: Callable[[int], T]) -> list[T]:
        rounds = self._rounds
        rounds.known = []
        while True:
            rounds.next = {}
            results = self._on(ranks, work)
            if not rounds.next:
                return results
            rounds.known.append(rounds.next)

    def together(self, work: Callable[[int], T]) -> list[T]:
        """One pipeline stage after the other. The results are those of the last."""
        return [self._in_rounds(ranks, work) for ranks in self._stages][-1]
