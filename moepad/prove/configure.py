"""The VllmConfig of a request, as the operator's server would have it, but for one GPU."""

import json
from pathlib import Path
from typing import Any

from moepad.harness import configure
from moepad.prove.request import ProofRequest

_TOKENS = 4096


def _model_folder(request: ProofRequest, folder: Path) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(request.config))
    for file in request.folder.iterdir() if request.folder else ():
        if file.suffix in (".py", ".safetensors", ".json") and file.name != "config.json":
            (folder / file.name).symlink_to(file)
    return folder


def vllm_config(request: ProofRequest, folder: Path) -> Any:
    from vllm.config import SchedulerConfig, SpeculativeConfig

    serve, layout = request.serve, request.serve.layout
    model = configure.model_config(
        _model_folder(request, folder),
        serve.quantization,
        serve.quantization_config,
        trust_remote_code=request.trust_remote_code,
        dtype=serve.dtype,
        max_model_len=128,
        language_model_only=True,
    )
    sizes = (layout.tp, layout.dp, layout.expert_parallel, layout.pcp)
    parallel = configure.parallel_config(*sizes, all2all_backend="allgather_reducescatter")
    target = {"target_model_config": model, "target_parallel_config": parallel}
    draft = SpeculativeConfig(**request.speculative, **target) if request.speculative else None
    scheduler = SchedulerConfig.default_factory(max_num_batched_tokens=_TOKENS, max_model_len=128)
    more = {"speculative_config": draft, "scheduler_config": scheduler}
    return configure.vllm_config(model, parallel, serve.moe_backend, 16 * serve.lora, **more)
