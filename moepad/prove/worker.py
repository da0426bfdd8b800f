"""The process that measures: one request after another, each result written down at once."""

import gc
import pickle
import signal
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from moepad.harness.configure import lane_device
from moepad.harness.lanes import Lane
from moepad.harness.process.groups import describe_error
from moepad.prove.configure import vllm_config
from moepad.prove.measure import Subject, measure
from moepad.prove.request import ProofRequest
from moepad.prove.results import Contents, Measurement
from moepad.prove.routed import RoutedSubject
from moepad.prove.shared_expert import MlpSubject
from moepad.prove.survey import Block, survey
from moepad.shared import admission
from moepad.shared.errors import UndeterminedError


def _layers(blocks: list[Block]) -> Iterator[tuple[str, Block, type[Subject]]]:
    for block in blocks:
        yield block.name, block, MlpSubject if block.dense else RoutedSubject
        if block.has_shared_expert:
            yield f"{block.name} (shared)", block, MlpSubject


def _results(
    request: ProofRequest, skip: int, folder: Path, device: torch.device
) -> Iterator[Contents | Measurement]:
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    admission.this_process.assumed = request.on_trial
    try:
        config = vllm_config(request, folder)
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            blocks, incomplete = survey(config)
        layers = [each for each in _layers(blocks) if request.routed or each[2] is MlpSubject]
        if not layers and request.has_experts:
            raise UndeterminedError("this model builds its experts without vLLM's common MoE layer")
    except Exception as error:
        traceback.print_exc()
        ours = isinstance(error, UndeterminedError)
        yield Contents(
            problem=str(error)
            if ours
            else f"vLLM does not take this model or these flags: {describe_error(error)}"
        )
        return
    yield Contents(tuple(name for name, _, _ in layers), incomplete)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        for _, block, kind in layers[skip:]:
            yield measure(block, kind, config, device, request.serve.layout)


def _gpu_is_lost(device: torch.device) -> bool:
    """After an illegal access, or a failed capture, nothing more runs in this process."""
    try:
        return device.type != "cpu" and (
            torch.cuda.is_current_stream_capturing() or float(torch.rand(1, device=device)) < 0
        )
    except RuntimeError:
        return True


def work(
    rank: int,
    folder: Path,
    tasks: Sequence[tuple[ProofRequest, int]],
    journal: Path,
    lane: Lane,
    deadline: float,
) -> None:
    """A task is a request and the number of its layers that are already done."""
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker.workspace import init_workspace_manager

    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # it ends the process even inside a kernel's wait
    load_general_plugins()
    device = lane_device(lane, 0)
    init_workspace_manager(device)
    gc.freeze()
    with open(journal, "ab", buffering=0) as file, torch.no_grad():
        for number, (request, skip) in enumerate(tasks):
            signal.setitimer(signal.ITIMER_REAL, deadline)
            for result in _results(request, skip, folder / f"model-{number}", device):
                file.write(pickle.dumps((number, result)))
                signal.setitimer(signal.ITIMER_REAL, deadline)
                if (
                    isinstance(result, Measurement)
                    and result.kind == "error"
                    and _gpu_is_lost(device)
                ):
                    return
