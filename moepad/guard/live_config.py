"""A live VllmConfig, written back as the `vllm serve` flags that bear on its experts."""

from typing import Any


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


def serve_flags(config: Any) -> dict[str, Any]:
    """The flags that would give this config, by long name and without the dashes."""
    parallel, model = config.parallel_config, config.model_config
    dtype = str(model.dtype).removeprefix("torch.")
    flags = {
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
        "enable-lora": config.lora_config is not None,
        "dtype": dtype,
        "quantization": model.quantization,
        "quantization-config": _quantization_config(model),
    }
    return {name: value for name, value in flags.items() if value}
