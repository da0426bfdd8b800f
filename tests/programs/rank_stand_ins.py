"""Run inside ranks by the tests of the stand-ins, the tolerances and the harness."""

import inspect
import os
import signal
import time

import torch

from moepad.matrix import compare
from moepad.matrix.oracle import reference, weights
from moepad.matrix.serving import small_model
from moepad.matrix.standins import aiter, flashinfer, trtllm_layout, usage
from moepad.matrix.worker.observe import observe


def calls(rank, folder, job):
    observe(rank, folder, job)
    return usage.calls


def flashinfer_signatures(rank, folder, job, names):
    import flashinfer as real

    kept = {}
    for name in names:
        parameters = inspect.signature(getattr(real, name)).parameters.values()
        kept[name] = inspect.Signature(
            p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else None)
            for p in parameters
        )
    return kept


def row_orders_match(rank, folder, job):
    from flashinfer.fused_moe import core

    tensor = torch.zeros(256, 8, dtype=torch.uint8)
    return [
        torch.equal(real({}, tensor, 128), ours({}, tensor, 128))
        for real, ours in (
            (core.get_w2_permute_indices_with_cache, trtllm_layout.row_order),
            (core._maybe_get_cached_w3_w1_permute_indices, trtllm_layout.gated_row_order),
        )
    ]


SPOILERS = {
    "float": lambda tensor: tensor.float(),
    "half": lambda tensor: tensor.half(),
    "long": lambda tensor: tensor.long(),
    "short": lambda tensor: tensor[:-1],
    "narrow": lambda tensor: tensor[:, :-32],
    "wide": lambda tensor: tensor.new_empty((len(tensor), 4096)),
    "strided": lambda tensor: tensor.new_empty((len(tensor), 4096))[:, : tensor.shape[1]],
    "none": lambda _: None,
    "word": lambda _: "diagonal",
}


def spoiled_call(rank, folder, job, argument, spoiler):
    """Runs the case with one argument of the kernel's call made wrong."""
    module, name = (aiter, "_run") if job.case.vendor == "amd" else (flashinfer, "_compute")
    kernel = getattr(module, name)

    def spoiled(call, *args):
        setattr(call, argument, SPOILERS[spoiler](getattr(call, argument)))
        return kernel(call, *args)

    setattr(module, name, spoiled)
    observe(rank, folder, job)


def error_of(rank, folder, job, change):
    """The worst token's error when the reference's activations are changed between the GEMMs."""

    def to_fp8(inner):
        quantised, scales = flashinfer.mxfp8_quantize(inner, False)
        factors = torch.exp2(scales.float() - 127).view(len(inner), -1).repeat_interleave(32, 1)
        return quantised.float() * factors

    changes = {
        "drop a block": lambda inner: inner.index_fill(1, torch.arange(64, 96), 0),
        "round to FP8": to_fp8,
    }
    spec, activate = job.case.experts, reference.activate
    inputs = weights.inputs(spec, 5, 0, 0)
    right = reference.moe(spec, *inputs, False)
    reference.activate = lambda *args: changes[change](activate(*args))
    changed = reference.moe(spec, *inputs, False)
    return float(compare.token_errors(changed.numpy(), right.numpy()).max())


def logprob_shift_of_a_dropped_block(rank, folder, job, prompts):
    from safetensors.torch import load_file, save_file

    small_model.write(rank, folder, job.case.experts, folder)
    right = small_model.logprobs(rank, folder, folder, prompts)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for name, tensor in tensors.items():
        if name.endswith("down_proj_blocks"):
            tensor[:, :, -1] = 0
    save_file(tensors, folder / "model.safetensors")
    changed = small_model.logprobs(rank, folder, folder, prompts)
    return max(abs(a - b) for a, b in zip(right[0], changed[0], strict=True))


def misbehave(rank, folder, how):
    """Rank 1 fails; rank 0 waits, as it would in a collective."""
    if rank == 1 and how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 1 and how == "raise":
        raise ValueError("rank 1's own words")
    assert (rank, how) != (1, "assert")
    if how != "nothing":
        time.sleep(600)
    return rank
