"""Run inside a rank by test_pad_experts.py. It plays every rank of the layout in turn."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import rank_fused_loaders
import torch
from rank_load_paths import NEW, OLD, Experts, Paths, available, experts_of, separate_tensors
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from moepad.harness import compat, configure
from moepad.harness.oracle import weights
from moepad.harness.turns import Turns
from moepad.matrix.standins.usage import provide
from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.observe import started


def _each_rank(job, config, device, function):
    with set_default_torch_dtype(torch.bfloat16):
        return Turns(config, device, job.case.tp, job.case.dp).each(lambda _: function())


def _which(spec, experts):
    """For each of the layer's places, the checkpoint's expert whose weights it holds."""
    downs = [weights.expert(spec, index, NEW).down.dense() for index in range(spec.count)]
    return [
        next((index for index, down in enumerate(downs) if held.equal(down.to(held))), None)
        for held in experts.w2_weight
    ]


def held_experts(rank, folder, job, model, paths):
    """By load path, then by rank. `model` names a checkpoint that has all experts in one tensor."""
    spec = job.case.experts
    tensors = rank_fused_loaders.choose(model, spec) if model else partial(separate_tensors, spec)
    with started(job, rank, folder) as (config, device):
        build = (
            rank_fused_loaders.builder(config) if model else partial(Experts, spec, config, device)
        )
        ways = Paths(config, device, build, {seed: tensors(seed) for seed in (OLD, NEW)}.get)

        def held(path):
            return _which(spec, experts_of(getattr(ways, path)()))

        return {
            path: _each_rank(job, config, device, partial(held, path))
            for path in available(paths, floats=True)
        }


def _use_deepep(config):
    """vLLM's own classes for it, without the library."""
    provide("deep_ep", Buffer=mock.Mock, Config=mock.Mock, EventOverlap=mock.Mock)
    from vllm.model_executor.layers.fused_moe import all2all_utils
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht

    all2all_utils.DeepEPHTPrepareAndFinalize = deepep_ht.DeepEPHTPrepareAndFinalize
    config.parallel_config.all2all_backend = "deepep_high_throughput"
    return all2all_utils


def told_to_deepep(rank, folder, job):
    """For each rank, the first expert as DeepEP is told it, and as the weights are loaded."""
    from vllm.distributed import get_ep_group

    with started(job, rank, folder) as (config, device):
        all2all_utils = _use_deepep(config)

        def first():
            model, group = Experts(job.case.experts, config, device), get_ep_group()
            model.load_weights(separate_tensors(job.case.experts, NEW).items())
            manager = mock.Mock(rank=group.rank_in_group, world_size=3, dp_world_size=3)
            group.device_communicator.all2all_manager = manager
            sender = all2all_utils.maybe_make_prepare_finalize(experts_of(model).moe_config, None)
            return sender.rank_expert_offset, _which(job.case.experts, experts_of(model))[0]

        return _each_rank(job, config, device, first)


def quantised_at_load(rank, folder, job):
    """What each rank holds at the moment when vLLM finds its layer complete, and quantises it."""
    from vllm.model_executor.layers.quantization.online.fp8 import Fp8PerTensorOnlineMoEMethod

    spec, seen, make = job.case.experts, [], configure.model_config
    type(current_platform).supports_fp8 = lambda *_: True
    configure.model_config = lambda path, **given: make(
        path, **given | {"quantization": "fp8_per_tensor"}
    )
    Fp8PerTensorOnlineMoEMethod.process_weights_after_loading = lambda _, experts: seen.append(
        _which(spec, experts)
    )
    with started(job, rank, folder) as (config, device):
        _use_deepep(config)

        def load():
            Experts(spec, config, device).load_weights(separate_tensors(spec, NEW).items())

        _each_rank(job, config, device, load)
    return seen


def build_with(rank, folder, job, flags):
    factory = compat.layer_factory()
    groups = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 2}  # for round robin
    eplb = flags.get("enable_eplb", False)
    compat.layer_factory = lambda: partial(factory, enable_eplb=eplb, **groups)
    with started(job, rank, folder) as (config, device):
        for name, value in flags.items():
            owner = config.load_config if name == "load_format" else config.parallel_config
            setattr(owner, name, value)
        _each_rank(job, config, device, partial(CaseLayer, job.case.experts, config, device))


def adapted(rank, folder, job):
    """The experts of an adapter that vLLM's LoRA manager picks for each rank."""
    from vllm.lora.layers import FusedMoEWithLoRA
    from vllm.lora.model_manager import LoRAModelManager

    spec = job.case.experts
    with started(job, rank, folder) as (config, device):

        def pick():
            layer = CaseLayer(spec, config, device)
            layer.load()
            layer.process()
            manager = SimpleNamespace(modules={"": FusedMoEWithLoRA(layer.runner)})
            return LoRAModelManager._restrict_to_local_experts(manager, "", [*range(spec.count)])

        return _each_rank(job, config, device, pick)
