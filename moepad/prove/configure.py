"""The VllmConfig of a request, as the operator's server would have it, but for one GPU."""

import json
from pathlib import Path
from typing import Any

from moepad.prove.request import Request

_TOKENS = 4096


def _model_folder(request: Request, folder: Path) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(request.config))
    for file in request.folder.iterdir() if request.folder else ():
        if file.suffix in (".py", ".safetensors", ".json") and file.name != "config.json":
            (folder / file.name).symlink_to(file)
    return folder


def vllm_config(request: Request, folder: Path) -> Any:
    from vllm import config
    from vllm.config.quantization import QuantizationConfigArgs
    from vllm.model_executor.models import registry

    # vLLM inspects a model in a new process, to keep the GPU out of this one. It is in already.
    registry._run_in_subprocess = lambda inspect_model: inspect_model()
    serve, layout = request.serve, request.serve.layout
    quantization: dict[str, Any] = {"quantization": serve.quantization or None}
    if serve.quantization_config:
        quantization["quantization_config"] = QuantizationConfigArgs(**serve.quantization_config)
    model = config.ModelConfig(
        model=str(_model_folder(request, folder)),
        skip_tokenizer_init=True,
        trust_remote_code=request.trust_remote_code,
        dtype=serve.dtype,
        enforce_eager=True,
        max_model_len=128,
        language_model_only=True,
        **quantization,
    )
    parallel = config.ParallelConfig(
        tensor_parallel_size=layout.tp,
        data_parallel_size=layout.dp,
        data_parallel_size_local=layout.dp,
        prefill_context_parallel_size=layout.pcp,
        enable_expert_parallel=layout.expert_parallel,
        all2all_backend="allgather_reducescatter",
        is_moe_model=True,
        distributed_executor_backend="mp",  # or vLLM would count the GPUs
    )
    speculative = None
    if request.speculative:
        speculative = config.SpeculativeConfig(
            **request.speculative, target_model_config=model, target_parallel_config=parallel
        )
    made = config.VllmConfig(
        model_config=model,
        parallel_config=parallel,
        speculative_config=speculative,
        scheduler_config=config.SchedulerConfig.default_factory(
            max_num_batched_tokens=_TOKENS, max_model_len=128
        ),
        lora_config=config.LoRAConfig() if serve.lora else None,
        kernel_config=config.KernelConfig(moe_backend=serve.moe_backend),
    )
    made.compilation_config.max_cudagraph_capture_size = 0
    return made
