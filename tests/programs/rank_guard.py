"""Run inside ranks by the tests of the guard."""

import inspect
import logging
import os
import sys
import time
from contextlib import suppress
from unittest import mock

from moepad.harness.oracle import checkpoint
from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.observe import started
from moepad.shared import fix_log, worker_rpc
from moepad.shared.layers import routed_layers
from moepad.shared.padded_heads import padded_heads
from moepad.shared.registry import FIX_IDS
from moepad.shared.settings import GUARD


def _edit_config(changes):
    write = checkpoint.model_config

    def edited(*args):
        table = write(*args) | changes
        if "ignore" in (table.get("quantization_config") or {}):  # no GPU, so no dense kernels
            table["quantization_config"]["ignore"] = ["*self_attn*", "re:.*self_attn.*", "lm_head"]
        return {key: value for key, value in table.items() if value is not None}

    checkpoint.model_config = edited


def _spoil(how, config):
    """Changes vLLM, as a later release might, once the plugin has loaded."""
    import vllm
    from vllm.model_executor.model_loader import utils

    from moepad.shared import kernels

    if how == "another release":
        vllm.__version__ = "0.99.0.dev1"
    elif how == "another kernel":
        kernels._BY_CLASS.clear()
        kernels.BY_BACKEND.clear()
    elif how == "another loader":
        config.load_config.load_format = "from_a_peer"
    elif how == "another way to build":
        utils.initialize_model = inspect.unwrap(utils.initialize_model)
    elif how in FIX_IDS:
        fix_log.unrecognised(how, "its target has gone")


def build_model(rank, folder, job, guard="rules", changes=None, spoil=None):
    """What the guard concluded and logged, and whether it imported `check`'s rules."""
    _edit_config(changes or {})
    lines = []
    with started(job, rank, folder) as (config, device):
        from vllm.model_executor.model_loader import utils

        handler = logging.Handler()
        handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
        fix_log.logger.addHandler(handler)
        fix_log.logger.addHandler(logging.StreamHandler())
        fix_log.logger.setLevel(logging.INFO)
        os.environ[GUARD] = guard
        _spoil(spoil, config)
        model = utils.initialize_model(config)
        if spoil == "another way to build":
            utils.process_weights_after_loading(model, config.model_config, device)
    said = [line for line in lines if "guard:" in line]
    return fix_log.engine.snapshot()["guard"], said, "moepad.preflight" in sys.modules


def build_twice(rank, folder, job):
    """As `--model-share-config` does: it catches the first error, and loads from disk."""
    _edit_config({})
    with started(job, rank, folder) as (config, _):
        from vllm.model_executor.model_loader.utils import initialize_model

        os.environ[GUARD], config.load_config.load_format = "rules", "model_share"
        with suppress(RuntimeError):
            initialize_model(config)
        initialize_model(config)


def lose_the_fix_while_loading(rank, folder, job):
    _edit_config({})
    with started(job, rank, folder) as (config, _):
        from vllm.model_executor.model_loader.utils import initialize_model

        os.environ[GUARD] = "rules"
        initialize_model(config)
        fix_log.unrecognised(job.case.fix, "its target has gone")


def hazards_of(rank, folder, job, changes):
    """Of a layer whose attributes, by their paths from it, have other values."""
    from moepad.guard.verdict import judge_built

    with started(job, rank, folder) as (config, device):
        layer = CaseLayer(job.case.experts, config, device)
        holders = {"layer": layer.experts, "moe": layer.experts.moe_config}
        holders["text"] = config.model_config.hf_config
        for path, value in changes.items():
            holder, name = path.split(".")
            setattr(holders[holder], name, value)
        found = judge_built(config, layer.runner)
        return found.findings, found.fatal


def on_flashinfer_b12x(rank, folder, job, on_input):
    """The findings of a layer that has been given that kernel, which needs an SM120 card."""
    from moepad.guard.verdict import judge_built

    with started(job, rank, folder) as (config, device):
        from vllm.model_executor.layers.fused_moe.oracle import nvfp4

        layer, backend = CaseLayer(job.case.experts, config, device), nvfp4.NvFp4MoeBackend
        layer.experts.apply_router_weight_on_input = on_input
        method = layer.experts.quant_method
        method.unquantized_backend = backend.FLASHINFER_B12X
        [method.experts_cls] = nvfp4.backend_to_kernel_cls(backend.FLASHINFER_B12X)
        return judge_built(config, layer.runner).findings


def proofs(rank, folder, job, verdict, cache, settings):
    """How often a start with each of `settings` runs the proof, which needs a GPU, and what it
    finds."""
    from moepad.guard import proof
    from moepad.shared.judgement import Judgement

    runs = folder / "runs"

    def run(config):
        with open(runs, "a") as file:
            file.write("x")
        time.sleep(1)
        return Judgement(verdict, "measured")

    os.environ.update(VLLM_CACHE_ROOT=str(cache), TMPDIR=str(folder))
    proof._run, proof.tempfile.tempdir, found = run, None, []
    with started(job, rank, folder) as (config, _):
        from vllm.distributed import get_world_group
        from vllm.platforms import current_platform

        type(current_platform).get_device_name = lambda *_: "a card"
        for env in settings:
            os.environ.update(env)
            proof._IMPORTED = time.time()
            get_world_group().barrier()
            result = proof.judge(config)
            get_world_group().barrier()
            found.append((result.verdict, len(runs.read_text())))
    return found


def prove_without_a_gpu(rank, folder, job):
    from moepad.guard import proof

    with started(job, rank, folder) as (config, _):
        return proof._run(config)


def status_under(rank, folder, job, launcher):
    """The ranks that one call to this worker alone reports, and of how many."""
    with started(job, rank, folder) as (config, _):
        from vllm.distributed import get_world_group
        from vllm.distributed.utils import StatelessProcessGroup
        from vllm.v1.worker.worker_base import WorkerBase

        parallel, world, own = config.parallel_config, get_world_group(), rank % job.case.tp
        if launcher == "external_launcher":  # as ParallelConfig and the executor then set them
            parallel.distributed_executor_backend, own = launcher, rank
            parallel.world_size *= parallel.data_parallel_size
        if launcher == "elastic":  # there, only the stateless group spans the engines
            import torch.distributed as dist

            store = dist.FileStore(str(folder / "stateless"))
            world.tcp_store_group = StatelessProcessGroup(rank, job.case.ranks, store)
            dist.distributed_c10d._get_default_store = dist.HashStore
        worker = WorkerBase(config, own, own, "")
        fix_log.note_zero_fill(f"layer of {rank}", "clean")
        world.barrier()
        status = worker_rpc.worker_status(worker)
        world.barrier()
        peers = [(peer["rank"], *peer["zero_fill"]) for peer in status["peers"]]
        return status["rank"], status["workers"], peers


def with_a_bf16_draft(rank, folder, job):
    """A draft's config is its target's, but vLLM builds it without the target's quantisation."""
    _edit_config({})
    with started(job, rank, folder) as (config, _):
        from vllm.model_executor.model_loader.utils import initialize_model

        os.environ[GUARD] = "rules"
        initialize_model(config)
        config.compilation_config.static_forward_context.clear()
        config.speculative_config, config.quant_config = mock.MagicMock(), None
        config.kernel_config.moe_backend = "triton"
        [draft] = routed_layers(initialize_model(config))
        return fix_log.engine.guard.verdict, type(draft.quant_method).__name__


def engine_that_loads_its_plugins_late(rank, folder, job):
    from vllm.v1.engine.core import EngineCoreProc

    core = EngineCoreProc.__new__(EngineCoreProc)
    before = hasattr(core, worker_rpc.METHOD)
    with started(job, rank, folder):
        return before, hasattr(core, worker_rpc.METHOD)


def load_past_the_guard(rank, folder, job):
    """A worker's load in which neither of vLLM's usual functions is called."""
    with started(job, rank, folder) as (config, _):
        from vllm.v1.worker.gpu_worker import Worker

        os.environ[GUARD] = "rules"
        worker = mock.MagicMock(vllm_config=config)
        Worker.load_model(worker)
        return fix_log.engine.guard.verdict


def padded_heads_of(rank, folder, job):
    with started(job, rank, folder) as (config, _):
        return list(padded_heads(vars(config.model_config.hf_text_config)).plans)
