"""Tokens a second of a whole engine in CUDA graphs: stock vLLM beside `fast`, on one GPU."""

import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from moepad.harness import engine
from moepad.harness.process.host import STOCK
from moepad.shared import fix_log
from moepad.shared.plan import ALIGN_SHARDS
from moepad.shared.settings import ALIGN
from tools.bench.sharing import alone, forget_the_users_settings, kernel_name, wait_for_all

REQUESTS = (1, 4, 16, 64)
_WAYS = {"stock": STOCK, "fast": {ALIGN: "fast"}}
_PROMPT, _UNTIMED, _TIMED, _PROFILED, _ROUNDS = 128, 8, 200, 32, 5
_FP8_SPREAD = 64.0


MODEL = "Qwen3-30B-A3B"
_CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 151936,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}


def _seed_weights(_: Any, model: Any, model_config: Any) -> None:
    """vLLM's dummy weights are nearly zero. With these, each token keeps a direction of its own
    through the layers, and so takes experts of its own."""
    torch.manual_seed(0)
    spread = model_config.get_hidden_size() ** -0.5
    for name, tensor in model.named_parameters():
        if "scale" in name:
            gain = 0.1 if "w2_" in name or "o_proj" in name else 1.0
            tensor.data.fill_(gain * spread / _FP8_SPREAD)
        elif "norm" in name:
            tensor.data.fill_(1)
        else:
            size = _FP8_SPREAD if tensor.itemsize == 1 else 1.0 if "embed" in name else spread
            tensor.data.copy_(torch.randn_like(tensor, dtype=torch.bfloat16) * size)


def _step_ends(llm: Any, requests: int, tokens: int) -> list[float]:
    """Generates for so many requests at once, and gives the clock after each step."""
    from vllm import SamplingParams

    prompts = torch.randint(10_000, (requests, _PROMPT), generator=torch.Generator().manual_seed(0))
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    for number, prompt in enumerate(prompts.tolist()):
        llm.llm_engine.add_request(str(number), {"prompt_token_ids": prompt}, sampling)
    ends = []
    while llm.llm_engine.has_unfinished_requests():
        if llm.llm_engine.step():
            ends.append(time.perf_counter())
    return ends


def _tokens_a_second(llm: Any, requests: int) -> float:
    """Of the steps in the middle, in which every request decodes."""
    ends = _step_ends(llm, requests, _TIMED + 2 * _UNTIMED)
    return requests * _TIMED / (ends[_UNTIMED + _TIMED] - ends[_UNTIMED])


def _profile(llm: Any) -> dict[str, float]:
    """Microseconds in each kernel, for a step of one request."""
    spent: Counter[str] = Counter()
    for sign, tokens in ((-1, 1), (1, 1 + _PROFILED)):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            _step_ends(llm, 1, tokens)
        for event in profiler.profiler.kineto_results.events():
            if event.device_type().name == "CUDA":
                spent[kernel_name(event.name())] += sign * event.duration_ns() / 1e3 / _PROFILED
    return {name: round(us) for name, us in spent.most_common() if us >= 1}


def _start(folder: Path) -> Any:
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    settings = {
        "load_format": "dummy",
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "attention_backend": "TRITON_ATTN",
        "max_model_len": 3 * _PROMPT,
        "max_num_seqs": max(REQUESTS),
        "kv_cache_memory_bytes": 3 * 2**30,
        "gpu_memory_utilization": 0.01,  # which vLLM only holds against the free memory
        "compilation_config": {"cudagraph_capture_sizes": list(REQUESTS)},
    }
    with mock.patch.object(DummyModelLoader, "load_weights", _seed_weights):
        return engine.start(0, folder, 1, engine.free_port(), settings)


def time_engine(rank: int, folder: Path, runs: Sequence[str]) -> dict[str, Any]:
    """The engines start side by side, and then take turns on the GPU, round after round."""
    from moepad.load_fix.decode import choice

    way = runs[rank]
    forget_the_users_settings()
    os.environ.update(_WAYS[way], VLLM_DEEP_GEMM_WARMUP="skip")
    choose, seconds = choice.choose, [0.0]

    def choose_undisturbed(*args: Any) -> None:
        with mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(folder / "only to compile")):
            choose(*args)
        wait_for_all(rank, folder / "loaded", len(runs))
        with mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(folder / "undisturbed")):
            start = time.perf_counter()
            choose(*args)
            seconds[0] = time.perf_counter() - start

    with mock.patch.object(choice, "choose", choose_undisturbed):
        llm = _start(folder / str(rank))
    for requests in REQUESTS:  # which may compile
        _step_ends(llm, requests, _UNTIMED)
    wait_for_all(rank, folder / "loaded", len(runs))
    rounds = []
    for number in range(_ROUNDS):
        wait_for_all(rank, folder / f"round-{number}", len(runs))
        with alone(folder / "gpu"):
            rounds.append([_tokens_a_second(llm, requests) for requests in REQUESTS])
    wait_for_all(rank, folder / "timed", len(runs))
    with alone(folder / "gpu"):
        profile = _profile(llm)
    rates = ([round(rate, 1) for rate in each] for each in zip(*rounds, strict=True))
    return {
        "model": MODEL,
        "way": way,
        "tokens_a_second": dict(zip(map(str, REQUESTS), rates, strict=True)),
        "profile": profile,
        "choosing_seconds": round(seconds[0], 1),
        "effects": fix_log.engine.fixes[ALIGN_SHARDS].effects[-1:],
    }
