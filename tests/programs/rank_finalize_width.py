"""Run inside ranks by test_finalize_width.py."""

import gc
import sys
import weakref

import torch
from layers import loaded_layer

from moepad.harness import modes
from moepad.harness.oracle import weights
from moepad.matrix.worker.observe import run_batches, started


def tolerant_copy(rank, folder, job, mode):
    """The tempting non-fix: keep the padded buffer, and fill as much of it as there is."""
    with started(job, rank, folder) as (config, device):
        layer = loaded_layer(job, config, device)
        kernel = layer.experts.quant_method.moe_kernel.impl
        stock = kernel._finalize

        def finalize(output, fused_out, *args, **kwargs):
            stock(output[:, : fused_out.shape[-1]], fused_out, *args, **kwargs)
            return output

        kernel._finalize = finalize
        return [o.values.shape for o in run_batches(job, layer, mode, modes.MODES[mode](layer))]


def op_outputs(rank, folder, job):
    """The shape, stride and storage size of what `torch.ops.vllm.moe_forward` returns."""
    with started(job, rank, folder) as (config, device):
        layer, seen = loaded_layer(job, config, device), []
        op = layer.runner._forward_entry
        assert op is torch.ops.vllm.moe_forward

        def watched(*args):
            out = op(*args)
            seen.append((tuple(out.shape), out.stride(), out.untyped_storage().nbytes()))
            return out

        layer.runner._forward_entry = watched
        list(run_batches(job, layer, "eager", modes.eager(layer)))
        return seen


def our_frames_per_call(rank, folder, job):
    """The modules of the plugin whose code runs during one call of the layer."""
    with started(job, rank, folder) as (config, device):
        layer, modules = loaded_layer(job, config, device), set()
        inputs = weights.inputs(job.case.experts, 5, 0, 0)
        with modes.step(layer, (5,)):
            sys.setprofile(lambda frame, *_: modules.add(frame.f_globals.get("__name__", "")))
            layer.runner(*inputs)
            sys.setprofile(None)
        plugin = ("moepad.cuda_fix", "moepad.rocm_fix", "moepad.load_fix", "moepad.shared.patching")
        return sorted(name for name in modules if name.startswith(plugin))


def under_sync_watch(rank, folder, job, planted):
    """Calls the layer while torch raises on any wait for the GPU."""
    with started(job, rank, folder) as (config, device):
        layer = loaded_layer(job, config, device)
        inputs = [part.to(device) for part in weights.inputs(job.case.experts, 5, 0, 0)]
        for watch in ("default", "error"):
            torch.cuda.set_sync_debug_mode(watch)
            with modes.step(layer, (5,)):
                output = layer.runner(*inputs)
            if planted:
                output.sum().item()
        return tuple(output.shape)


def replaced_kernel_is_freed(rank, folder, job):
    with started(job, rank, folder) as (config, device):
        layer = loaded_layer(job, config, device)
        old = weakref.ref(layer.experts.quant_method.moe_kernel.impl)
        gc.disable()
        layer.reload()
        return old() is None
