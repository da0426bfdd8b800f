"""DeepSeek-V3.2 in pipeline stages, whose tensors pass through vLLM's own send and receive."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from vllm.distributed import get_pp_group, get_tp_group

from moepad.matrix.standins import mixers

_OWN_CODE = "vllm.models.deepseek_v32"
_sent: dict[int, list[torch.Tensor]] = {}
"""By the rank that is to receive them."""


def build(config: Any) -> Any:
    """A release that serves the model with DeepSeek-V2's code gets that code."""
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_executor.models.registry import _VLLM_MODELS

    if _VLLM_MODELS["DeepseekV32ForCausalLM"][0] != _OWN_CODE:
        generic = import_module("vllm.model_executor.models.deepseek_v2")
        with mock.patch.object(generic, "DeepseekAttention", mixers.NoAttention):
            return initialize_model(config)
    code = import_module(f"{_OWN_CODE}.nvidia.model")
    with (
        mock.patch.object(config.model_config.hf_config, "index_topk", 128, create=True),
        mock.patch.object(code, "DeepseekV32Attention", mixers.NoAttention),
        mock.patch.object(code, "SparseMLAIndexGroupBuilder", create=True),
    ):
        return initialize_model(config, model_class=code.DeepseekV32ForCausalLM)


@contextmanager
def _without_a_network(group: Any) -> Iterator[None]:
    """Ranks take turns, so what one sends waits in `_sent`. A repeated call replaces it."""
    incoming, outgoing = iter(_sent.get(group.rank, ())), list[torch.Tensor]()

    def send(tensor: torch.Tensor, dst: int, **_: Any) -> Any:
        outgoing.append(tensor.clone())
        _sent[dst] = outgoing
        return mock.Mock()

    def receive(tensor: torch.Tensor, **_: Any) -> Any:
        tensor.copy_(next(incoming))
        return mock.sentinel.sender

    def start_to_receive(tensor: torch.Tensor, **_: Any) -> Any:
        receive(tensor)
        return mock.Mock()

    wire: dict[str, Any] = {"send": send, "isend": send, "recv": receive, "irecv": start_to_receive}
    with mock.patch.multiple(torch.distributed, is_initialized=lambda: True, **wire):
        yield


def run(model: Any, states: torch.Tensor) -> Any:
    """This rank's stage, as vLLM's worker runs it. The last one gives the hidden states."""
    from vllm.sequence import IntermediateTensors

    stages, received = get_pp_group(), None
    if not stages.is_first_rank:
        with _without_a_network(stages):
            received = IntermediateTensors(stages.recv_tensor_dict(all_gather_group=get_tp_group()))
    output = model.model.forward(None, torch.arange(len(states)), received, states)
    if not stages.is_last_rank:
        with _without_a_network(stages):
            stages.send_tensor_dict(output.tensors, all_gather_group=get_tp_group())
    return output
