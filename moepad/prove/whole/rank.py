"""One rank of an engine on the small checkpoint: it records at TP1, or compares with the record."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from moepad.harness import engine
from moepad.load_fix.reshard.features import draft_of
from moepad.preflight.inputs.files import Json
from moepad.prove.whole.differences import DRAFT, RankReport
from moepad.shared import admission, fix_log
from moepad.shared.errors import UndeterminedError

_LONG, _SHORT, _NEW_TOKENS = 300, (5, 37), 5
"""Some kernels take another path above 256 tokens."""
_KV_CACHE_BYTES = 2**28
_RECORD = "tp1.pt"


class EngineJob(NamedTuple):
    folder: Path
    """It holds the small checkpoints, and TP1's record."""
    text: Json
    """The small language model's config."""
    settings: dict[str, Any]
    ranks: int
    port: int
    on_trial: bool
    is_reference: bool


def _selected(text: Json) -> int:
    """How many tokens sparse attention selects. Its indexer shows only in a longer context."""
    own = text | (text.get("sparse_attention_config") or {})
    blocks = own.get("sparse_topk_blocks") or own.get("index_topk_blocks") or 0
    size = own.get("sparse_block_size") or own.get("index_block_size") or 0
    return int(blocks * size or own.get("index_topk") or own.get("indexer_budget") or 0)


def _prompts(text: Json) -> list[list[int]]:
    long, vocab = _LONG + _selected(text), text["vocab_size"]
    return [
        [(7 * place * place + 13 * length) % (vocab - 3) + 3 for place in range(length - 1)]
        + [vocab - 1]
        for length in (long, *_SHORT)
    ]


def _settings(job: EngineJob, longest: int) -> dict[str, Any]:
    """Both engines must take the same steps, and run the models' Python in each."""
    settings: dict[str, Any] = {"kv_cache_memory_bytes": _KV_CACHE_BYTES} | job.settings
    if (job.folder / "draft").exists():
        own = {"model": str(job.folder / "draft")}
        settings["speculative_config"] = settings["speculative_config"] | own
    return settings | {
        "enforce_eager": True,
        "async_scheduling": False,
        "enable_prefix_caching": False,
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "max_model_len": longest + 64,
        "max_num_batched_tokens": longest + 256,
        "max_num_seqs": 4,
        "gpu_memory_utilization": 0.01,  # which vLLM only holds against the free memory
    }


def _models(worker: Any) -> dict[str, tuple[Any, Any]]:
    """By label, the model and its draft, each with its ModelConfig."""
    runner, config = worker.model_runner, worker.vllm_config
    found = {"": (worker.get_model(), config.model_config)}
    if draft := draft_of(config):
        drafter = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
        if not (model := getattr(drafter, "model", None)):
            raise UndeterminedError("the draft was not found in this vLLM's model runner")
        found[DRAFT] = (model, draft)
    return found


def _generate(llm: Any, prompts: list[list[int]]) -> None:
    from vllm import SamplingParams

    asked = SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True, detokenize=False)
    for batch in (prompts, prompts[1:2]):  # the second has steps of one token
        llm.generate([{"prompt_token_ids": each} for each in batch], asked, use_tqdm=False)


def run(
    rank: int, scratch: Path, job: EngineJob, start: Callable[..., Any] = engine.start
) -> RankReport | None:
    import torch
    from vllm.distributed import get_tp_group

    from moepad.prove.whole import probes

    admission.this_process.assumed, prompts = job.on_trial, _prompts(job.text)
    # vLLM would first compile DeepGEMM for hundreds of batch sizes, which takes minutes.
    os.environ["VLLM_DEEP_GEMM_WARMUP"] = "skip"
    llm = start(rank, job.folder / "model", job.ranks, job.port, _settings(job, len(prompts[0])))
    [models] = llm.collective_rpc(_models)

    def generate(observe: probes.Observer) -> None:
        for label, (model, config) in models.items():
            probes.attach(model, label, config, observe)
        _generate(llm, prompts)

    if job.is_reference:
        records: probes.Records = {}
        generate(functools.partial(probes.record, records))
        for (module, side, _), calls in records.items():
            is_finite = not any((each.isnan() | each.isposinf()).any() for each in calls)
            if side != "input" and not (is_finite and any(each.any() for each in calls)):
                raise UndeterminedError(f"{module} gives {'only zeros' if is_finite else 'NaN'}")
        torch.save(records, job.folder / _RECORD)
        return None
    splits_tokens = llm.llm_engine.vllm_config.parallel_config.use_sequence_parallel_moe
    comparison = probes.Comparison(
        torch.load(job.folder / _RECORD, mmap=True), get_tp_group(), splits_tokens
    )
    generate(comparison)
    differences = list(comparison.differences())
    return RankReport(differences, comparison.missed(), fix_log.engine.snapshot())
