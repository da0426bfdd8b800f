"""Run inside a rank by test_load_paths.py: every rank of a layout in turn, by every load path."""

import os
import runpy
import traceback
from collections import ChainMap
from dataclasses import replace
from functools import partial

import torch
from vllm.model_executor.model_loader import get_model_loader, reload
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from moepad.harness import compat, configure
from moepad.harness.experts import load_tensor
from moepad.harness.oracle import checkpoint, fp4, reference, weights
from moepad.harness.oracle.activations import ReferenceActivation
from moepad.harness.turns import Turns
from moepad.matrix.standins import marlin
from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.observe import started
from moepad.shared.dirty import dirty_allocator
from moepad.shared.patching import module_exists, rebind
from moepad.shared.state import state_of

LOADERS = "vllm.model_executor.model_loader"
OLD, NEW = 0, 1
"""Two sets of weights. Every path must end with the second."""


class Experts(torch.nn.Module):
    """A model of nothing but one layer's experts."""

    def __init__(self, spec, config, device):
        super().__init__()
        self.runner = CaseLayer(spec, config, device).runner

    def load_weights(self, named):
        for key, tensor in named:
            index, shard_id, name = key.split()
            load_tensor(self.runner.routed_experts, name, shard_id, int(index), tensor)


def separate_tensors(spec, seed):
    return {
        f"{index} {shard_id} {name}": tensor
        for index in range(spec.count)
        for name, shard_id, tensor in checkpoint.expert_tensors(weights.expert(spec, index, seed))
    }


class Paths:
    """Each public method is one way to a model with the NEW weights."""

    def __init__(self, config, device, build, tensors):
        self._config, self._device = config, device
        self._make, self._tensors = build, tensors

    def _build(self, load_format="auto"):
        self._config.load_config.load_format = load_format
        self._config.compilation_config.static_forward_context.clear()
        return self._make()

    def _process(self, model, mode="layerwise"):
        os.environ["VLLM_RELOAD_MODE"] = mode
        process_weights_after_loading(model, self._config.model_config, self._device)
        return model

    def _loaded(self, seed):
        model = self._build()
        model.load_weights(self._tensors(seed).items())
        return model

    def _reload(self, model):
        with dirty_allocator():
            reload.initialize_layerwise_reload(model)
            model.load_weights(self._tensors(NEW).items())
            self.held_to_the_end = reload.layerwise.get_layerwise_info(experts_of(model)).can_load()
            reload.finalize_layerwise_reload(model, self._config.model_config)
        return model

    def cold(self):
        return self._process(self._loaded(NEW))

    def dummy_then_real(self):
        model = self._build("dummy")
        get_model_loader(self._config.load_config).load_weights(model, self._config.model_config)
        return self._reload(self._process(model))

    def layerwise(self):
        return self._reload(self._process(self._loaded(OLD)))

    def sleep_and_wake(self):
        """Sleep of level 2 keeps the addresses and not the bytes. Its allocator needs a GPU."""
        return self._reload(scrambled(self._process(self._loaded(OLD))))

    def direct(self):
        model = scrambled(self._process(self._loaded(OLD), "direct"))
        reload.start_reload(model)
        model.load_weights(self._tensors(NEW).items())
        reload.finish_reload(model, self._config.model_config, self._device)
        return model

    def planned(self):
        from vllm.distributed.weight_transfer.base import ParamMeta

        model, plan, tensors = self._process(self._loaded(OLD), "direct"), None, self._tensors(NEW)
        for _ in range(2):  # the first traces the loaders, and the second only replays
            reload.start_reload(scrambled(model))
            metas = (ParamMeta(name, t.dtype, tuple(t.shape)) for name, t in tensors.items())
            plan = plan or reload.plan_loads(model, metas)
            reload.load_planned(model, plan, tensors.items())
            reload.finish_reload(model, self._config.model_config, self._device)
        return model

    def sparse(self):
        from vllm.model_executor.model_loader import checkpoint_weight_patch as sparse

        model = self._process(self._loaded(OLD))
        for first in (0, 1):
            patches = [
                sparse.CheckpointWeightPatch(
                    name, t.shape, t.dtype, t.flatten()[first::2], torch.arange(first, t.numel(), 2)
                )
                for name, t in self._tensors(NEW).items()
            ]
            sparse.load_checkpoint_weight_patches(model, patches)
        return model

    def sharded_state(self):
        from vllm.model_executor.model_loader import ShardedStateLoader

        ShardedStateLoader.save_model(self._loaded(NEW), self._config.model_config.model)
        model = self._build("sharded_state")
        get_model_loader(self._config.load_config).load_weights(model, self._config.model_config)
        return self._process(model)


def experts_of(model):
    return next(module for module in model.modules() if hasattr(module, "_load_w2"))


def scrambled(model):
    """As after a kernel's conversion, whose layout has live weights where the padding was."""
    for parameter in experts_of(model).parameters(recurse=False):
        if parameter.ndim == 3:
            parameter.untyped_storage().fill_(0x3C)
    return model


def available(paths, floats):
    needs = {
        "direct": module_exists(f"{LOADERS}.reload.direct"),
        "planned": module_exists(f"{LOADERS}.reload.plan"),
        "sparse": module_exists(f"{LOADERS}.checkpoint_weight_patch") and floats,
    }
    return [path for path in paths if needs.get(path, True)]


def _matrices(model):
    return {
        name: tensor.data.contiguous().view(torch.uint8).clone()
        for name, tensor in experts_of(model).named_parameters(recurse=False)
        if tensor.ndim == 3
    }


def _dense(encoding, experts, stem, index, matrix):
    """From the tensors as the loader left them; integers, as Marlin or Triton is given them."""
    if encoding.values == "int":
        return marlin.dense_integers(encoding, experts, stem, index)
    named = (f"{stem}_{name}" for name in ("weight_packed", "weight"))
    codes = next(getattr(experts, name) for name in named if hasattr(experts, name))[index]
    if encoding.values == "float":
        return codes.float()
    values = fp4.unpack(codes) if encoding.values == "fp4" else codes.float()
    inverse = getattr(experts, f"{stem}_weight_scale_inv", None)
    scales = (getattr(experts, f"{stem}_weight_scale") if inverse is None else inverse)[index]
    scales = fp4.from_e8m0(scales) if scales.dtype == torch.uint8 else scales.float()
    if not encoding.rows:
        return values * scales.flatten()[0]
    scales = scales.repeat_interleave(encoding.rows, 0)[: len(values)]
    scales = scales.repeat_interleave(encoding.group or values.shape[1], 1)[:, : values.shape[1]]
    return values * scales * (matrix.unit if encoding.kind == "nvfp4" else 1)


def share_of_the_output(spec, experts, states):
    """This rank's part of the sum of every expert's output."""
    total = torch.zeros_like(states)
    for index in range(spec.count):
        _, up, down = weights.expert(spec, index, NEW)
        w13, w2 = (
            _dense(spec.encoding, experts, s, index, m) for s, m in (("w13", up), ("w2", down))
        )
        x = torch.nn.functional.pad(states, (0, w13.shape[1] - spec.hidden))
        total += (ReferenceActivation()(*(x @ w13.T).chunk(2, 1)) @ w2.T)[:, : spec.hidden]
    return total


def distance(spec, shares, states):
    experts = (weights.expert(spec, index, NEW) for index in range(spec.count))
    whole = sum(reference.through(states, expert, ReferenceActivation()) for expert in experts)
    return float((sum(shares) - whole).norm() / whole.norm())


def states_for(spec):
    return weights.normal(3, spec.hidden, seed=0).float()


def differs(path, cold):
    try:
        ended = _matrices(path())
    except RuntimeError as error:
        traceback.print_exc()
        return repr(error)
    return [name for name in cold if not ended[name].equal(cold[name])]


def walk(job, config, device, build, tensors, paths):
    """How far the cold load is from the reference, the paths that end with other bytes than it, and
    whether a layerwise reload holds the layer's tensors until the end."""
    spec, case = job.case.experts, job.case
    paths, states = available(paths, spec.encoding.values == "float"), states_for(spec)
    ways = Paths(config, device, build, tensors)

    def one_rank(_):
        model = ways._loaded(NEW)
        converted = spec.encoding.values == "int" and ways._process(model)
        share = share_of_the_output(spec, experts_of(model), states)
        cold = _matrices(converted or ways._process(model))
        wrong = {path: how for path in paths if (how := differs(getattr(ways, path), cold))}
        state = state_of(experts_of(model).moe_config)
        return share, wrong, getattr(ways, "held_to_the_end", None), state.resharded_by, state.finer

    with set_default_torch_dtype(torch.bfloat16):
        shares, wrong, held, fixes, finer = zip(
            *Turns(config, device, case.tp).each(one_rank), strict=True
        )
    found = {"distance": distance(spec, shares, states), "wrong": dict(ChainMap(*wrong))}
    return found | {"held": any(held), "fixes": set(fixes), "finer": set(finer), "paths": paths}


def every_path(rank, folder, job, paths):
    spec, type(current_platform).supports_fp8 = job.case.experts, lambda *_: True
    with started(job, rank, folder) as (config, device):

        def on(spec, paths):
            sized = replace(job, case=replace(job.case, experts=spec))
            both = {seed: separate_tensors(spec, seed) for seed in (OLD, NEW)}
            build = partial(Experts, spec, config, device)
            return walk(sized, config, device, build, both.get, paths)

        found = on(spec, paths)
        crashed = {path: how for path, how in found["wrong"].items() if isinstance(how, str)}
        if found["held"] or crashed:  # as stock vLLM does with some formats at any size
            stock = on(replace(spec, hidden=512, intermediate=256 * job.case.tp), paths)
            assert stock["fixes"] == {""}
            found["held"] = found["held"] and not stock["held"]
            for path, _ in crashed.items() & {(p, str(how)) for p, how in stock["wrong"].items()}:
                del found["wrong"][path]
        return found


def with_marlins_preparation(rank, folder, job, paths):
    """Only the compiled op is stood in, by another order of the same words."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

    def repack(b_q_weight, size_k, size_n, num_bits, **_):
        return b_q_weight.flip(0, 1).reshape(size_k // 16, size_n * num_bits // 2)

    real = runpy.run_path(marlin_utils_fp4.__file__)
    # Where vLLM has the first, compressed-tensors MXFP4 goes through that.
    names = ("prepare_moe_fp4_layer_for_marlin", "prepare_moe_mxfp4_layer_for_marlin")
    name = next(filter(real.get, names))
    rebind(name, getattr(marlin_utils_fp4, name), real[name])
    _custom_ops.gptq_marlin_repack = repack
    globals()["scrambled"] = lambda model: model
    return every_path(rank, folder, job, paths)


def _each_ranks_share(job, config, device, share):
    spec = job.case.experts
    with set_default_torch_dtype(torch.bfloat16):
        models = Turns(config, device, job.case.tp).each(share)
    shares, facts = zip(*models, strict=True)
    return distance(spec, shares, states_for(spec)), set(facts)


def as_loaded(rank, folder, job, bias=False):
    """The distance from the reference, and the ranks' widths, before any conversion."""
    spec, factory = job.case.experts, compat.layer_factory()
    compat.layer_factory = lambda: partial(factory, has_bias=bias)
    with started(job, rank, folder) as (config, device):

        def share(_):
            model = Experts(spec, config, device)
            model.load_weights(separate_tensors(spec, NEW).items())
            experts = experts_of(model)
            width = experts.moe_config.intermediate_size_per_partition
            return share_of_the_output(spec, experts, states_for(spec)), width

        return _each_ranks_share(job, config, device, share)


def requantised(rank, folder, job):
    """The distance from the reference of what vLLM is about to quantise anew, and who acted."""
    from vllm.model_executor.layers.quantization.online.fp8 import Fp8PerBlockOnlineMoEMethod

    spec, seen, make = job.case.experts, [], configure.model_config
    type(current_platform).supports_fp8 = lambda *_: True
    configure.model_config = lambda path, **given: make(
        path, **given | {"settings": {"moe": "fp8_per_block"}}
    )
    Fp8PerBlockOnlineMoEMethod.process_weights_after_loading = lambda _, experts: seen.append(
        share_of_the_output(spec, experts, states_for(spec))
    )
    with started(job, rank, folder) as (config, device):

        def share(_):
            model = Experts(spec, config, device)
            fix = state_of(experts_of(model).moe_config).resharded_by
            model.load_weights(separate_tensors(spec, NEW).items())
            return seen.pop(), fix

        return _each_ranks_share(job, config, device, share)
