"""vLLM's configuration as a server would have it, for layers that are built without one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moepad.harness.lanes import Lane
from moepad.shared.patching import rebind


def inspect_models_here() -> None:
    """vLLM inspects a model in a new process, to keep the GPU out of this one. It is in already."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect_model: inspect_model()


def model_config(
    folder: Path, quantization: str = "", settings: Mapping[str, Any] | None = None, **more: Any
) -> Any:
    """`settings` are those of --quantization-config."""
    from vllm.config import ModelConfig
    from vllm.config.quantization import QuantizationConfigArgs, resolve_quantization_config

    inspect_models_here()
    asked = QuantizationConfigArgs(**settings) if settings else None
    return ModelConfig(
        model=str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        quantization=quantization or None,
        quantization_config=resolve_quantization_config(quantization or None, asked),
        **more,
    )


def parallel_config(tp: int, dp: int, expert_parallel: bool, pcp: int = 1, **more: Any) -> Any:
    from vllm.config import ParallelConfig

    return ParallelConfig(
        tensor_parallel_size=tp,
        data_parallel_size=dp,
        data_parallel_size_local=dp,
        prefill_context_parallel_size=pcp,
        enable_expert_parallel=expert_parallel,
        is_moe_model=True,
        distributed_executor_backend="mp",  # or vLLM would count the GPUs
        **more,
    )


def vllm_config(model: Any, parallel: Any, moe_backend: str, lora_rank: int, **more: Any) -> Any:
    """A `lora_rank` of 0 leaves LoRA off."""
    from vllm import config

    made = config.VllmConfig(
        model_config=model,
        parallel_config=parallel,
        lora_config=config.LoRAConfig(max_lora_rank=lora_rank) if lora_rank else None,
        kernel_config=config.KernelConfig(moe_backend=moe_backend),
        **more,
    )
    # A GPU platform sets this itself; some releases' experts read it even in eager mode.
    made.compilation_config.max_cudagraph_capture_size = 0
    return made


def hide_humming() -> None:
    """Hides Humming from vLLM, so that integers get the kernels that they get on Ampere and Ada
    cards."""
    from vllm.utils import import_utils

    if has_humming := getattr(import_utils, "has_humming", None):
        rebind("has_humming", has_humming, lambda: False)


def lane_device(lane: Lane, rank: int) -> Any:
    import torch

    if not lane.gpus:
        return torch.device("cpu")
    device = torch.device("cuda", rank if lane.real else 0)
    torch.cuda.set_device(device)
    return device
