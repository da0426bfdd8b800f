"""Run inside a rank by the tests of the decode kernel. Without a GPU, Triton interprets it."""

import itertools
import logging
import os
from contextlib import contextmanager
from unittest import mock

import torch

from moepad.harness.oracle import reference, weights
from moepad.harness.poison import poisoned
from moepad.harness.turns import Turns
from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.observe import started
from moepad.shared import fix_log


def _mend_the_interpreter():
    """It would multiply the bits of BF16, and lose the carry as it rounds to FP8."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def create_dot(builder, a, b, *more):
        if a.dtype == tl.bfloat16:
            a, b = (builder.cast_impl(each, tl.float32) for each in (a, b))
        return dot(builder, a, b, *more)

    def create_fp_to_fp(builder, values, to, rounding):
        if to.scalar != tl.float8e4nv:
            return convert(builder, values, to, rounding)
        codes = torch.from_numpy(values.data).to(torch.float8_e4m3fn)
        return TensorHandle(codes.view(torch.uint8).numpy(), to.scalar)

    convert = InterpreterBuilder.create_fp_to_fp
    InterpreterBuilder.create_fp_to_fp = create_fp_to_fp
    dot, InterpreterBuilder.create_dot = InterpreterBuilder.create_dot, create_dot


def _repack_as_marlin_does():
    """By vLLM's own reference for its compiled op."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils_test

    def repack(codes):
        order = marlin_utils_test.get_weight_perm(4)
        return marlin_utils_test.marlin_weights(codes, *codes.shape, 4, order)

    def gptq(packed, *_, **__):
        rows = torch.stack([packed >> 4 * place & 15 for place in range(8)], 2).flatten(1, 2)
        return torch.stack([repack(each) for each in rows])

    def awq(packed, *_, **__):
        places = (0, 4, 1, 5, 2, 6, 3, 7)
        rows = torch.stack([packed >> 4 * place & 15 for place in places], 3).flatten(2)
        return torch.stack([repack(each) for each in rows])

    _custom_ops.gptq_marlin_moe_repack, _custom_ops.awq_marlin_moe_repack = gptq, awq


@contextmanager
def _loaded(job, folder):
    """Every rank's layer, and their turns."""
    if not job.lane.real:
        from vllm.platforms import current_platform

        from moepad.matrix.standins import cutlass_experts, triton_experts

        type(current_platform).supports_fp8 = lambda *_: True
        type(current_platform).get_device_name = lambda *_: "GPU"
        _mend_the_interpreter()
        triton_experts.install()
        cutlass_experts.install()
    with started(job, 0, folder) as (config, device):
        if not job.lane.real:
            _repack_as_marlin_does()
        turns = Turns(config, device, job.case.tp, job.case.dp)
        layers = turns.each(lambda _: CaseLayer(job.case.experts, config, device))
        turns.each(lambda place: layers[place].load())
        turns.each(lambda place: layers[place].process())
        yield layers, turns


def _batch(spec, tokens, device):
    """All tokens want the first expert most. From three on, the last is a padding token."""
    states, logits = (each.to(device) for each in weights.inputs(spec, tokens, 0, 0))
    logits[:, 0] = logits.amax(1) + 1
    expected = reference.moe(spec, states, logits, False)
    shares, ids = reference.route(spec, logits).topk(spec.top_k)
    if tokens > 2:
        states[-1], shares[-1], ids[-1], expected[-1] = torch.nan, torch.nan, -1, 0
    return (states, shares, ids.int()), expected


def _error(outputs, expected):
    wrong = sum(each.float() for each in outputs) - expected
    return float((wrong.norm(dim=1) / expected.norm(dim=1).clamp(min=1e-9)).max())


def _spoil_padding(experts):
    if experts.on_marlin:
        experts.w2.scales[:, -(-experts.live // experts.w2.block[1]) :] = torch.nan
        return 16 * experts.w2.weights.shape[1] - experts.live
    width = experts.w2.weights.shape[2]
    for padding in (
        experts.w13.weights.unflatten(1, (2, width))[:, :, experts.live :],
        experts.w2.weights[..., experts.live :],
    ):
        padding.copy_(torch.full(padding.shape, torch.nan))
    return width - experts.live


def errors(rank, folder, job, batches, every_tile):
    """The worst token's error against float32 for each way, and each rank's padding."""
    from moepad.load_fix.decode import launch, ways
    from moepad.load_fix.decode.layers import matrices_of

    with _loaded(job, folder) as (layers, _):
        ranks, device, found = [matrices_of(each.experts) for each in layers], layers[0].device, {}
        padding = [_spoil_padding(each) for each in ranks]
        for tokens, kernels in batches:
            given, expected = _batch(job.case.experts, tokens, device)
            gate_up, down = ways.TILES[kernels].values()
            for place in range(max(len(gate_up), len(down)) if every_tile else 1):
                tiles = (own[place % len(own)] for own in (gate_up, down))
                way = ways.Way(tokens + 1, kernels, *tiles)
                with poisoned(device):
                    outputs = [launch.run(each, way, *given) for each in ranks]
                found[way] = _error(outputs, expected)
    return found, padding


def beside_vllms(rank, folder, job, tokens):
    """The mean error against float32 of each kind of decode kernel, and of vLLM's."""
    from moepad.load_fix.decode import forward, launch, ways
    from moepad.load_fix.decode.layers import matrices_of

    with _loaded(job, folder) as ([layer], _):
        spec, experts = job.case.experts, layer.experts
        states = torch.randn(tokens, spec.hidden, device=layer.device).bfloat16()
        logits = torch.randn(tokens, spec.count, device=layer.device)
        expected = reference.moe(spec, states, logits, False)
        shares, ids = reference.route(spec, logits).topk(spec.top_k)
        given = (states, shares, ids.int())
        own = (way._replace(tokens=tokens) for way in ways.first_ways(1, False))
        outputs = [launch.run(matrices_of(experts), way, *given) for way in own]
        outputs.append(forward.vllms_own(experts, *given))
        return [float((each - expected).norm() / expected.norm()) for each in outputs]


def after_a_reload(rank, folder, job):
    """The errors with scrambled weights, and with those reloaded."""
    from moepad.load_fix.decode import choice, launch

    with _loaded(job, folder) as (layers, turns):
        given, expected = _batch(job.case.experts, 5, layers[0].device)
        for layer in layers:
            with mock.patch.object(launch, "run"):  # whose trial of 64 tokens would be slow here
                assert choice.force(layer.experts)
            layer.experts.w2_weight_scale_inv.mul_(2)
        before = _error([each.experts.forward_modular(*given) for each in layers], expected)
        turns.each(lambda place: layers[place].reload())
        return before, _error([each.experts.forward_modular(*given) for each in layers], expected)


def forced_where_nothing_compiles(rank, folder, job):
    from moepad.load_fix.decode import choice, launch

    with (
        _loaded(job, folder) as ([layer], _),
        mock.patch.object(launch, "run", side_effect=RuntimeError("out of resource")),
    ):
        return choice.force(layer.experts), "forward_modular" in vars(layer.experts)


def start_ups(rank, folder, job, fault="", cached=None):
    """For each of two starts: which batches left vLLM's kernel, the timings taken, and the log.

    The clock is stood in. By it the decode kernel wins up to 4 tokens, and ties at 8.
    """
    from moepad.load_fix.decode import choice, launch, layers, trials

    def microseconds(kernel, _, batches):
        return 8.0 if kernel is trials.vllms_own else len(batches[0][0])

    os.environ["VLLM_CACHE_ROOT"] = str(folder / "cache")
    if fault == "swapped halves":
        layers._UP_FIRST["TritonExperts"] = True
    found, lines, trials._CALLS = [], [], 2
    fix_log.logger.addFilter(lambda record: lines.append(record.getMessage()))
    fix_log.logger.setLevel(logging.INFO)
    with _loaded(job, folder) as ([layer, *_], turns), turns.rank(0):
        if fault == "zeros":
            layer.experts.w2_weight.zero_()
        for _ in range(2):
            lines.clear()
            with mock.patch.object(trials, "_microseconds", side_effect=microseconds) as clock:
                choice.choose([layer.experts], (2, 4, 8, 512))
            for file in folder.glob("cache/moepad/decode-times/*") if cached is not None else ():
                file.write_text(cached)
            taken = []
            for tokens in (1, 3, 5, 9) if "forward_modular" in vars(layer.experts) else ():
                with mock.patch.object(launch, "run") as run:
                    given, _ = _batch(job.case.experts, tokens, layer.device)
                    layer.experts.forward_modular(given[0], given[1], given[2].clamp(min=0))
                taken += itertools.repeat(tokens, run.call_count)
            found.append((taken, clock.call_count > 0, "\n".join(lines)))
    return found


def wraps_the_warm_up(rank, folder, job):
    with _loaded(job, folder):
        from vllm.v1.worker.gpu_worker import kernel_warmup

        return kernel_warmup.__code__.co_filename.endswith("patching.py")
