"""Run inside ranks by test_fail_closed.py."""

import os
from functools import partial

import torch
from layers import loaded_layer

from moepad.harness import compat
from moepad.harness.experts import load_tensor
from moepad.harness.oracle import checkpoint
from moepad.load_fix.reshard import ranks
from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.observe import started


def with_settings(rank, folder, job, settings):
    """Each rank has its own variables. Returns an entry for each use of the ranks' store."""
    os.environ.update(settings[rank])
    uses, store, ranks.PATIENCE = [], ranks.ranks_store, 1
    ranks.ranks_store = lambda: uses.append(rank) or store()
    with started(job, rank, folder) as (config, device):
        loaded_layer(job, config, device)
        return uses


def unreadable(rank, folder, job):
    """As if a release had renamed the weights."""
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

    create = UnquantizedFusedMoEMethod.create_weights

    def renamed(method, layer, *args, **kwargs):
        create(method, layer, *args, **kwargs)
        layer.gate_up = layer._parameters.pop("w13_weight")

    UnquantizedFusedMoEMethod.create_weights = renamed
    with started(job, rank, folder) as (config, device):
        CaseLayer(job.case.experts, config, device)


def with_subclass(rank, folder, job, overridden):
    from vllm.model_executor.layers.fused_moe import layer, routed_experts

    inherited = getattr(routed_experts.RoutedExperts, overridden)
    own = {overridden: lambda *args, **kwargs: inherited(*args, **kwargs)}
    layer.RoutedExperts = type("Own", (routed_experts.RoutedExperts,), own)
    with started(job, rank, folder) as (config, device):
        loaded_layer(job, config, device)


def with_scales_written_directly(rank, folder, job):
    with started(job, rank, folder) as (config, device):
        layer = CaseLayer(job.case.experts, config, device)
        for name, shard_id, index, tensor in checkpoint.separate_experts(job.case.experts):
            if "scale" not in name:
                load_tensor(layer.experts, name, shard_id, index, tensor)
        layer.process()


def with_a_tensor_of_another_shape(rank, folder, job):
    with started(job, rank, folder) as (config, device):
        experts, spec = CaseLayer(job.case.experts, config, device).experts, job.case.experts
        experts.w2_weight.data.fill_(7)
        try:
            load_tensor(experts, "w2_weight", "w2", 0, torch.zeros(spec.hidden, 171))
        finally:
            assert (experts.w2_weight == 7).all()


def with_a_router_bias_that_has_a_loader(rank, folder, job):
    bias, factory = torch.nn.Parameter(torch.zeros(4)), compat.layer_factory()
    own = bias.weight_loader = lambda param, loaded_weight: None
    compat.layer_factory = lambda: partial(factory, e_score_correction_bias=bias)
    with started(job, rank, folder) as (config, device):
        return CaseLayer(
            job.case.experts, config, device
        ).experts.e_score_correction_bias is bias and (bias.weight_loader is own)


def with_kernel(rank, folder, job, known):
    """A subclass of Triton's kernel, or a class that only has its name."""
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

    init = UnquantizedFusedMoEMethod.__init__

    def with_another(method, *args, **kwargs):
        init(method, *args, **kwargs)
        bases = (method.experts_cls,) if known else method.experts_cls.__bases__
        method.experts_cls = type("Mine" if known else "TritonExperts", bases, {})
        method.experts_cls.__module__ = __name__

    UnquantizedFusedMoEMethod.__init__ = with_another
    with started(job, rank, folder) as (config, device):
        experts = CaseLayer(job.case.experts, config, device).experts
        return experts.moe_config.intermediate_size_per_partition


def with_transfer_backend(rank, folder, job, backend):
    from vllm.config import WeightTransferConfig

    with started(job, rank, folder) as (config, device):
        config.weight_transfer_config = WeightTransferConfig()
        config.weight_transfer_config.backend = backend
        experts = CaseLayer(job.case.experts, config, device).experts
        return experts.moe_config.intermediate_size_per_partition
