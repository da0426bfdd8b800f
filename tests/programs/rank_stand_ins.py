"""Run inside ranks by the tests of the stand-ins, the tolerances and the harness."""

import functools
import inspect
import os
import signal
import sys
import time
import traceback
from importlib import import_module

import torch

from moepad.harness.oracle import reference, weights
from moepad.harness.process.groups import RankError
from moepad.matrix import compare
from moepad.matrix.serving import small_model
from moepad.matrix.standins import aiter, flashinfer, flashinfer_absent, usage
from moepad.matrix.worker.observe import observe


def calls(rank, folder, job):
    observe(rank, folder, job)
    return usage.calls


def without_flashinfer(rank, folder, job):
    for name in [name for name in sys.modules if name.partition(".")[0] == "flashinfer"]:
        del sys.modules[name]
    sys.modules["flashinfer"] = None
    return observe(rank, folder, job)


def row_orders_match(rank, folder, job):
    from flashinfer.fused_moe import core

    tensor = torch.zeros(256, 8, dtype=torch.uint8)
    return [
        torch.equal(real({}, tensor, 128), ours({}, tensor, 128))
        for real, ours in (
            (core.get_w2_permute_indices_with_cache, flashinfer_absent.row_order),
            (core._maybe_get_cached_w3_w1_permute_indices, flashinfer_absent.gated_row_order),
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
    """Runs the case with one argument of vLLM's call made wrong. Returns who refused, and how."""
    module = aiter if job.case.vendor == "amd" else import_module("flashinfer")
    name = "fused_moe" if module is aiter else "trtllm_fp4_block_scale_moe"
    kernel = getattr(module, name)

    @functools.wraps(kernel)
    def spoiled(*args, **kwargs):
        call = inspect.signature(kernel).bind(*args, **kwargs).arguments
        return kernel(**call | {argument: SPOILERS[spoiler](call[argument])})

    setattr(module, name, spoiled)
    try:
        observe(rank, folder, job)
    except RankError as error:
        *_, (frame, _) = traceback.walk_tb(error.__cause__.__traceback__)
        return frame.f_globals["__name__"].partition(".")[0], str(error.__cause__)
    return None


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
