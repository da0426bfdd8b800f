"""Run inside ranks by the tests of the fixes that act while weights load."""

import functools
import inspect
import logging
import sys

import torch

from moepad.harness import modes
from moepad.harness.oracle import checkpoint
from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.observe import run_batches, started
from moepad.rocm_fix.declared import declared_pad
from moepad.shared import fix_log
from moepad.shared.layers import layer_padding, live_columns


def _show_log():
    fix_log.logger.addHandler(logging.StreamHandler(sys.stdout))
    fix_log.logger.setLevel(logging.INFO)
    fix_log.logger.propagate = False


def _bytes(layer):
    return [p.view(torch.uint8).numpy().tobytes() for p in layer.experts.parameters()]


def dirty_load(rank, folder, job, tensor=None, index=None, value=1, dummy=False, report=False):
    """Loads, writes one element of `tensor`, and converts. Also says if the check wrote any.
    With `report`, it says so after a refusal too."""
    from moepad.rocm_fix import aiter_intermediate_pad as fix

    with started(job, rank, folder) as (config, device):
        _show_log()
        layer, check, untouched = CaseLayer(job.case.experts, config, device), fix.dirty_tensors, []

        def watched(tensors, *args, **kwargs):
            before = _bytes(layer)
            found = check(tensors, *args, **kwargs)
            untouched.append(_bytes(layer) == before)
            return found

        fix.dirty_tensors = watched
        if dummy:
            from vllm.model_executor.model_loader import get_model_loader

            config.load_config.load_format = "dummy"
            get_model_loader(config.load_config).load_weights(layer.runner, config.model_config)
        else:
            layer.load()
        if tensor:
            getattr(layer.experts, tensor).data[index] = value
        try:
            layer.process()
        except fix_log.RefusedError as error:
            print(error)
            if not report:
                raise
        return fix_log.engine.snapshot() | {"untouched": all(untouched)}


def load_twice(rank, folder, job, layers=1):
    """Loads `layers` layers, then reloads the last against a dirty allocator."""
    from moepad.shared.dirty import dirty_allocator

    with started(job, rank, folder) as (config, device):
        _show_log()
        built = []
        for _ in range(layers):
            config.compilation_config.static_forward_context.clear()
            built.append(layer := CaseLayer(job.case.experts, config, device))
            layer.load()
            layer.process()
        outputs = [*run_batches(job, layer, "eager", modes.eager(layer))]
        with dirty_allocator():
            layer.reload()
        outputs += run_batches(job, layer, "eager", modes.eager(layer))
        pad = None
        if job.case.vendor == "amd":
            pad = declared_pad(layer.experts.quant_method.moe_kernel.fused_experts)
        same = outputs[0].values.tobytes() == outputs[1].values.tobytes()
        return fix_log.engine.snapshot() | {"pad": pad, "same": same}


def streamed_load(rank, folder, job):
    """gpt-oss's experts one at a time, as RL weight updates send them."""
    with started(job, rank, folder) as (config, device):
        layer = CaseLayer(job.case.experts, config, device)
        names = {"gate_up_proj": "w13", "down_proj": "w2"}
        kinds = {"blocks": "weight", "scales": "weight_scale", "bias": "bias"}
        for key, stack in checkpoint.gpt_oss_experts(job.case.experts).items():
            prefix, _, last = key.rpartition(".")
            projection, _, kind = last.rpartition("_")
            name = f"{names[projection]}_{kinds[kind]}"
            layer.model.load_weights((f"{prefix}.{e}.{name}", t) for e, t in enumerate(stack))
        filled = int(layer.experts.w13_weight[0].any(1).sum()) // 2
        layer.process()
        return fix_log.engine.zero_fill, len(live_columns(layer.experts.moe_config)), filled


def loaded_columns(rank, folder, job):
    """What the padding model says, beside the columns of `w2` that vLLM's loader really filled."""
    with started(job, rank, folder) as (config, device):
        layer = CaseLayer(job.case.experts, config, device)
        layer.load()
        model = layer_padding(layer.experts.moe_config, layer.experts).intermediate
        filled = layer.experts.w2_weight.flatten(0, 1).any(0)
        return (model.live, model.allocated), (2 * int(filled.sum()), 2 * len(filled))


def unquantised_gpt_oss_columns(rank, folder, job):
    checkpoint_config = checkpoint.model_config
    checkpoint.model_config = lambda spec: {
        key: value for key, value in checkpoint_config(spec).items() if key != "quantization_config"
    }
    with started(job, rank, folder) as (config, device):
        experts = CaseLayer(job.case.experts, config, device).experts
        return live_columns(experts.moe_config, experts)


def other_scheme_on_aiter(rank, folder, job):
    """AiterExperts on a padded MXFP4 layer's config, but with FP8's quantisation."""
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe import AiterExperts

    with started(job, rank, folder) as (config, device):
        moe_config = CaseLayer(job.case.experts, config, device).experts.moe_config
        experts = AiterExperts(moe_config, fp8_w8a8_moe_quant_config(torch.ones(4), torch.ones(4)))
        return moe_config.intermediate_pad, declared_pad(experts)


def split_biases(rank, folder, job):
    """The numbers of the gate and up bias rows that the common loader leaves on this rank."""
    from moepad.harness import compat

    factory = compat.layer_factory()
    compat.layer_factory = lambda: lambda **kwargs: factory(has_bias=True, **kwargs)
    with started(job, rank, folder) as (config, device):
        bias = CaseLayer(job.case.experts, config, device).experts.w13_bias
        numbers = torch.arange(1.0, job.case.experts.intermediate + 1)
        bias.data = bias.data.float()
        for shard_id in ("w1", "w3"):
            bias.weight_loader(bias, numbers, "w13_bias", shard_id, 0)
        return [half[half > 0].int().tolist() for half in bias[0].chunk(2)]


def build_only(rank, folder, job, load_format):
    with started(job, rank, folder) as (config, device):
        config.load_config.load_format = load_format
        CaseLayer(job.case.experts, config, device)


def padded_at_the_end(rank, folder, job):
    """Gives this vLLM the fault of 0.28 and older, in each module that holds the functions."""
    from vllm.model_executor.layers.quantization.utils import flashinfer_fp4_moe, flashinfer_utils

    from moepad.matrix.worker.observe import observe
    from moepad.shared.patching import rebind

    def faulty(align, rows_first):
        @functools.wraps(align)
        def regressed(*args, **kwargs):
            padded = align(*args, **kwargs)
            given = signature.bind(*args, **kwargs).args
            for target, source in zip(padded[:rows_first], given, strict=False):
                if target is not source:
                    target.zero_()
                    target[:, : source.shape[1]] = source
            return padded

        signature = inspect.signature(align)
        del regressed.__wrapped__
        regressed.__signature__ = signature
        return regressed

    for name, rows_first in (("align_fp4_moe_weights_for_fi", 2), ("align_moe_weights_for_fi", 1)):
        align = getattr(flashinfer_utils, name)
        rebind(name, align, faulty(align, rows_first))
    seen = observe(rank, folder, job)
    by_name = flashinfer_fp4_moe.align_fp4_moe_weights_for_fi
    return seen.weights_digest, by_name is flashinfer_utils.align_fp4_moe_weights_for_fi


def fill_the_disk(rank, folder, job):
    with open("/dev/full", "w") as full:
        full.write("weights")
