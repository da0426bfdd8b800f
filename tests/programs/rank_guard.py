"""Run inside ranks by the tests of the guard."""

import logging
import os
import sys
import time
from unittest import mock

from moepad.matrix.oracle import checkpoint
from moepad.matrix.worker.observe import started
from moepad.shared import fix_log, worker_rpc
from moepad.shared.layers import routed_layers
from moepad.shared.settings import GUARD


def _edit_config(changes):
    write = checkpoint.model_config

    def edited(*args):
        table = write(*args) | changes
        if "ignore" in (table.get("quantization_config") or {}):  # no GPU, so no dense kernels
            table["quantization_config"]["ignore"] = ["*self_attn*", "re:.*self_attn.*", "lm_head"]
        return {key: value for key, value in table.items() if value is not None}

    checkpoint.model_config = edited


def build_model(rank, folder, job, guard="rules", changes=None, spoil=None):
    """What the guard concluded and logged, and whether it imported the rules."""
    import vllm

    _edit_config(changes or {})
    lines = []
    with started(job, rank, folder) as (config, _):
        from vllm.model_executor.model_loader.utils import initialize_model
        from vllm.platforms import current_platform

        from moepad.guard import start

        handler = logging.Handler()
        handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
        fix_log.logger.addHandler(handler)
        fix_log.logger.setLevel(logging.INFO)
        os.environ[GUARD], by_rules = guard, start._by_rules

        def spoilt(*args):
            if spoil and spoil[0] == "0":
                vllm.__version__ = spoil
            elif spoil == "model":
                config.model_config.hf_config.to_dict = lambda: {
                    "num_experts": 4,
                    "hidden_size": 8,
                    "intermediate_size": 8,
                    "num_layers": 1,
                }
            elif spoil:
                capability = {"gpu": (7, 0), "itself": "nonsense"}[spoil]
                type(current_platform).get_device_capability = lambda *_: capability
            return by_rules(*args)

        start._by_rules = spoilt
        initialize_model(config)
    said = [line for line in lines if "guard:" in line]
    return fix_log.guard, said, "moepad.guard.rules" in sys.modules


def proofs(rank, folder, job, verdict, cache, settings):
    """How often a start with each of `settings` runs the proof, which needs a GPU, and what it
    finds."""
    from moepad.guard import proof
    from moepad.guard.judgement import Judgement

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


def with_backend_chosen_behind_the_flags(rank, folder, job):
    from moepad.guard import rules

    _edit_config({})
    with started(job, rank, folder) as (config, _):
        from vllm.model_executor.model_loader.utils import initialize_model

        model = initialize_model(config)
        config.kernel_config.moe_backend = "auto"
        layers = list(routed_layers(model))
        return list(rules.judge(config, config.model_config, model, layers).findings)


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
        return fix_log.guard["verdict"], type(draft.quant_method).__name__


def engine_that_loads_its_plugins_late(rank, folder, job):
    from vllm.v1.engine.core import EngineCoreProc

    core = EngineCoreProc.__new__(EngineCoreProc)
    before = hasattr(core, worker_rpc.METHOD)
    with started(job, rank, folder):
        return before, hasattr(core, worker_rpc.METHOD)
