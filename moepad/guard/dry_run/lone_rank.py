"""One rank with no peer: vLLM forms its own groups, over a backend that sends nothing."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401  (it registers the backend)
from torch._C._distributed_c10d import HashStore
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state

from moepad.shared.errors import DeviceNeededError

_BACKEND = "fake"


class _NoCommunicator:
    def __getattr__(self, name: str) -> Any:
        raise DeviceNeededError(f"it needs the GPUs' communicator ({name})")

    def destroy(self) -> None:
        pass


def engine_size(config: Any) -> int:
    parallel = config.parallel_config
    sizes = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    return int(sizes * parallel.pipeline_parallel_size)


def engines(config: Any) -> int:
    """A dense model's DP engines are all alike, and know nothing of each other."""
    return config.parallel_config.data_parallel_size if config.model_config.is_moe else 1


def _config_of(config: Any, rank: int) -> Any:
    """Building changes it, so each rank has a copy, as each worker has."""
    own = copy.deepcopy(config)
    parallel = own.parallel_config
    parallel.data_parallel_size = engines(config)
    parallel.data_parallel_rank, parallel.rank = divmod(rank, engine_size(config))
    parallel.data_parallel_index = parallel.data_parallel_rank
    return own


@contextmanager
def _offline(nodes: int, ranks: int) -> Iterator[None]:
    new_group, init = dist.new_group, parallel_state.GroupCoordinator.__init__

    def coordinate(group: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(init).bind(group, *args, **kwargs)
        wanted = call.arguments["use_device_communicator"]
        call.arguments.update(use_device_communicator=False, use_message_queue_broadcaster=False)
        init(*call.args, **call.kwargs)
        if wanted and group.world_size > 1:
            group.device_communicator = _NoCommunicator()

    def in_the_same_node_as(pg: Any, source_rank: int = 0) -> list[bool]:
        places = [rank * nodes // ranks for rank in dist.get_process_group_ranks(pg)]
        return [place == places[source_rank] for place in places]

    with (
        mock.patch.object(dist, "new_group", lambda ranks, **_: new_group(ranks)),
        mock.patch.object(parallel_state.GroupCoordinator, "__init__", coordinate),
        mock.patch.object(parallel_state, "in_the_same_node_as", in_the_same_node_as),
    ):
        yield


@contextmanager
def as_rank(config: Any, rank: int) -> Iterator[Any]:
    """Gives the rank's VllmConfig. Ranks are numbered over all DP engines."""
    own, ranks = _config_of(config, rank), engines(config) * engine_size(config)
    parallel = own.parallel_config
    dist.init_process_group(_BACKEND, store=HashStore(), rank=rank, world_size=ranks)
    with _offline(parallel.nnodes, ranks), set_current_vllm_config(own):
        try:
            parallel_state._WORLD = parallel_state.init_world_group(list(range(ranks)), 0, _BACKEND)
            parallel_state._NODE_COUNT = parallel.nnodes
            with mock.patch.object(parallel, "enable_elastic_ep", False):  # whose groups use TCP
                parallel_state.ensure_model_parallel_initialized(
                    parallel.tensor_parallel_size,
                    parallel.pipeline_parallel_size,
                    parallel.prefill_context_parallel_size,
                    parallel.decode_context_parallel_size,
                )
            yield own
        finally:
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()
