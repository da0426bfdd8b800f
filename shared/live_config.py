"""A live VllmConfig, written back as the flags that `moepad prove` takes."""

import json
from collections.abc import Iterator
from typing import Any

_DEFAULTS = {
    **{f"{kind}-parallel-size": 1 for kind in ("tensor", "data", "pipeline", "prefill-context")},
    **dict.fromkeys(("moe-backend", "kv-cache-dtype", "model-impl"), "auto"),
    "nnodes": 1,
    "all2all-backend": "allgather_reducescatter",
    "expert-placement-strategy": "linear",
    "eplb-config": {"num_redundant_experts": 0},
}


def _quantization_config(model: Any) -> dict[str, Any]:
    """What was asked for the experts. vLLM has turned each name into a key by now."""
    from vllm.config.quantization import QUANT_KEY_NAMES

    asked = getattr(model, "quantization_config", None)
    names = {key: name for name, key in QUANT_KEY_NAMES.items()}
    keys = {
        part: getattr(getattr(asked, "moe", None), part, None) for part in ("weight", "activation")
    }
    moe = {part: names.get(key, str(key)) for part, key in keys.items() if key is not None}
    found = {"moe": moe, "targets": getattr(asked, "targets", None)}
    return {name: value for name, value in found.items() if value}


def _speculative_config(config: Any) -> dict[str, Any]:
    if not (draft := config.speculative_config):
        return {}
    own = {"model": draft.model} if draft.model != config.model_config.model else {}
    return {"method": draft.method, "num_speculative_tokens": draft.num_speculative_tokens, **own}


def serve_flags(config: Any) -> dict[str, Any]:
    """By long name and without the dashes. Those that have their default are left out."""
    parallel, model = config.parallel_config, config.model_config
    if callable(model.hf_overrides):
        raise ValueError("hf_overrides is a function, which cannot be passed to another process")
    attention, cache = config.attention_config.backend, config.cache_config
    flags = {
        "revision": model.revision,
        "hf-config-path": model.hf_config_path,
        "hf-overrides": model.hf_overrides,
        "trust-remote-code": model.trust_remote_code,
        "model-impl": model.model_impl,
        "tensor-parallel-size": parallel.tensor_parallel_size,
        "data-parallel-size": parallel.data_parallel_size,
        "pipeline-parallel-size": parallel.pipeline_parallel_size,
        "prefill-context-parallel-size": parallel.prefill_context_parallel_size,
        "enable-expert-parallel": parallel.enable_expert_parallel,
        "all2all-backend": parallel.all2all_backend,
        "expert-placement-strategy": parallel.expert_placement_strategy,
        "nnodes": parallel.nnodes,
        "enable-eplb": parallel.enable_eplb,
        "eplb-config": {"num_redundant_experts": parallel.eplb_config.num_redundant_experts},
        "moe-backend": config.kernel_config.moe_backend,
        "attention-backend": attention and attention.name,
        "kv-cache-dtype": cache.cache_dtype,
        "block-size": getattr(cache, "user_specified_block_size", False) and cache.block_size,
        "enable-lora": config.lora_config is not None,
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization,
        "quantization-config": _quantization_config(model),
        "speculative-config": _speculative_config(config),
    }
    return {name: value for name, value in flags.items() if value and value != _DEFAULTS.get(name)}


def prove_arguments(config: Any) -> Iterator[str]:
    for name, value in ({"model": config.model_config.model} | serve_flags(config)).items():
        text = json.dumps(value) if isinstance(value, dict) else value
        yield f"--{name}" if value is True else f"--{name}={text}"
