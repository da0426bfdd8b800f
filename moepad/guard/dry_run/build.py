"""Builds the model of one rank after the other, under the fixes and the guard."""

import copy
import gc
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerWrapperBase

from moepad.guard.dry_run import lone_rank, outcome
from moepad.guard.dry_run.outcome import DryRunResult
from moepad.harness import meta_build
from moepad.shared import fix_log
from moepad.shared.judgement import BROKEN, Judgement

_FROM_EACH_END = 8


def _ranks(config: Any) -> list[int]:
    """A pipeline stage's ranks differ only in their shares, which fall from its first to its last.
    So of many, those at both ends are enough."""
    size, stages = lone_rank.engine_size(config), config.parallel_config.pipeline_parallel_size
    every = range(lone_rank.engines(config) * size)
    by_stage = (
        [rank for rank in every if rank % size * stages // size == n] for n in range(stages)
    )
    ends = (ranks[:_FROM_EACH_END] + ranks[-_FROM_EACH_END:] for ranks in by_stage)
    return sorted({rank for ranks in ends for rank in ranks})


def create_worker(config: Any) -> None:
    """Constructs vLLM's worker, but does not call its `init_device`. A platform or a `--worker-cls`
    may change vLLM in its constructor."""
    place = {"local_rank": 0, "rank": 0, "distributed_init_method": "", "is_driver_worker": True}
    WorkerWrapperBase(rpc_rank=0).init_worker([{"vllm_config": config, **place}])


def drafts(config: Any) -> Iterator[Any]:
    from vllm.distributed import get_pp_group

    speculative = config.speculative_config
    draft = speculative and speculative.draft_model_config
    if draft is None or draft is config.model_config or not get_pp_group().is_last_rank:
        return
    own = copy.copy(config)
    own.kernel_config = copy.copy(own.kernel_config)
    if backend := getattr(speculative, "moe_backend", None):
        own.kernel_config.moe_backend = backend
    if speculative.method != "draft_model":  # a head, which is built with its target's config
        yield meta_build.build_model(own, draft)
        return
    own.model_config = draft
    own.quant_config = own.get_quantization_config(draft, own.load_config)
    yield meta_build.build_model(own, draft, "draft_model")


def _weight_bytes(model: Any) -> int | None:
    """None where they shrink as they load."""
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    if any(getattr(method, "uses_meta_device", False) for method in methods):
        return None
    return sum(each.nbytes for each in model.parameters() if each.is_meta)


def _build_rank(config: Any, rank: int) -> tuple[list[Judgement], int | None]:
    """What was concluded of it, and the bytes of its weights."""
    said = fix_log.begin_engine().judgements
    model = None
    with lone_rank.as_rank(config, rank) as own:
        try:
            model = meta_build.build_model(own, own.model_config)
            list(drafts(own))
        except Exception as error:
            if isinstance(error, fix_log.RefusedError) and said and said[-1].fatal:
                return said, None  # the guard's own refusal
            return [outcome.of_build(error, rank, is_draft=model is not None)], None
    unjudged = outcome.undetermined("the guard did not see the model").judgements
    return list(said or unjudged), _weight_bytes(model)


def _too_large(config: Any, held: int) -> Iterator[Judgement]:
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return
    total = held
    with suppress(Exception):  # not every device says
        total = current_platform.get_device_total_memory()
    if held > total:
        yield Judgement(
            BROKEN,
            f"the weights do not fit: a rank holds {held / 2**30:.1f} GiB, and this device has "
            f"{total / 2**30:.1f} GiB. Spread the model over more GPUs",
        )


def _notes(config: Any, built: int, held: int) -> Iterator[str]:
    total = lone_rank.engines(config) * lone_rank.engine_size(config)
    size = f", of which the fullest holds {held / 2**30:.2f} GiB of weights" if held else ""
    yield f"built {built} of {total} ranks on the meta device{size}. No weight was read"
    if 0 < (gpus := torch.cuda.device_count()) < total:
        yield f"the layout needs {total} GPUs. This machine shows {gpus}, and the rest are assumed"
    if meta_build.holds_a_context():
        yield "a library made a CUDA context, which held some GPU memory until now"


def every_rank(config: Any) -> DryRunResult:
    """Stops at the first that cannot be built."""
    judgements: list[Judgement] = []
    built, fullest = 0, 0
    with meta_build.without_a_context():
        create_worker(config)
        gc.freeze()  # or each rank's many modules would have it search all of vLLM again
        for rank in _ranks(config):
            found, held = _build_rank(config, rank)
            judgements += found
            if found[-1].fatal:
                break
            built, fullest = built + 1, max(fullest, held or 0)
    judgements += _too_large(config, fullest)
    return DryRunResult(tuple(dict.fromkeys(judgements)), tuple(_notes(config, built, fullest)))
