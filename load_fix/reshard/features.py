"""Refuses to pad for a server that has a feature which cannot follow."""

from contextlib import suppress
from operator import attrgetter
from typing import Any

from moepad.shared import fix_log
from moepad.shared.features import obstacle
from moepad.shared.patching import module_exists

UNPADDED = "a --tensor-parallel-size that needs no padding; `moepad check --gpus N` lists them"
_SPARSE_PATCHES = "vllm.model_executor.model_loader.checkpoint_weight_patch"
_FIELDS = {
    "enable-lora": "lora_config",
    "load-format": "load_config.load_format",
    "model-impl": "model_config.model_impl",
    "quantization": "model_config.quantization",
    "weight-transfer-config": "weight_transfer_config.backend",
    "speculative-config": "speculative_config.draft_model_config",
    "kv-transfer-config": "kv_transfer_config.kv_connector",
    "kv-offloading-size": "cache_config.kv_offloading_size",
    "calculate-kv-scales": "cache_config.calculate_kv_scales",
    "decode-context-parallel-size": "parallel_config.decode_context_parallel_size",
}


def refusal(fix_id: str, reason: str, feature: str) -> fix_log.RefusedError:
    return fix_log.RefusedError(
        f"moepad: {fix_id}: {reason}, and padding does not work with {feature}. Drop that, or use "
        f"{UNPADDED}."
    )


def server_flags(config: Any = None) -> dict[str, object]:
    """The server's flags, in the form that `obstacle` takes. `config` is a VllmConfig, by default
    the current one."""
    from vllm.config import get_current_vllm_config

    config = config or get_current_vllm_config()
    flags: dict[str, object] = {}
    for name, path in _FIELDS.items():
        with suppress(AttributeError):  # a feature that is off, or that this release lacks
            flags[name] = attrgetter(path)(config)
    if flags.get("speculative-config") is config.model_config:  # n-grams, and no model
        del flags["speculative-config"]
    if backend := flags.get("weight-transfer-config"):
        if backend == "sparse_nccl" and not module_exists(_SPARSE_PATCHES):
            backend = "sparse_nccl in this release"  # it writes straight into the parameters
        flags["weight-transfer-config"] = {"backend": backend}
    return flags


def require_plain_server(fix_id: str, reason: str, config: Any = None) -> None:
    if feature := obstacle(fix_id, server_flags(config)):
        raise refusal(fix_id, reason, feature)
