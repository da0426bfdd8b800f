"""Refuses to pad for a server that has a feature which cannot follow."""

from contextlib import suppress
from operator import attrgetter
from typing import Any

from moepad.shared import fix_log
from moepad.shared.admission import admitted_by
from moepad.shared.architectures import PADDED
from moepad.shared.features import obstacle
from moepad.shared.patching import module_exists

UNPADDED = "a --tensor-parallel-size that needs no padding; `moepad check --gpus N` lists them"
_SPARSE_PATCHES = "vllm.model_executor.model_loader.checkpoint_weight_patch"
_FIELDS = {
    "enable-lora": "lora_config",
    "load-format": "load_config.load_format",
    "draft-load-format": "speculative_config.draft_load_config.load_format",
    "model-impl": "model_config.model_impl",
    "quantization": "model_config.quantization",
    "weight-transfer-config": "weight_transfer_config.backend",
    "fully-sharded-loras": "lora_config.fully_sharded_loras",
    "kv-offloading-backend": "cache_config.kv_offloading_backend",
    "kv-offloading-size": "cache_config.kv_offloading_size",
    "calculate-kv-scales": "cache_config.calculate_kv_scales",
    "decode-context-parallel-size": "parallel_config.decode_context_parallel_size",
}


def refusal(fix_id: str, reason: str, feature: str) -> fix_log.RefusedError:
    return fix_log.RefusedError(
        f"moepad: {fix_id}: {reason}, and padding does not work with {feature}. Drop that, or use "
        f"{UNPADDED}."
    )


def may_pad(model: Any) -> bool:
    """Whether the layers around the experts may be padded, given a model's ModelConfig. A dense
    model must be on the list, or admitted."""
    return bool(model and (model.is_moe or model.architecture in PADDED or admitted_by(model)))


def draft_of(config: Any) -> Any:
    """The draft's ModelConfig. None without a draft, and for n-grams, which need no model."""
    draft = getattr(config.speculative_config, "draft_model_config", None)
    return None if draft is config.model_config else draft


def server_flags(config: Any = None) -> dict[str, object]:
    """The server's flags, in the form that `obstacle` takes. `config` is a VllmConfig, by default
    the current one."""
    from vllm.config import get_current_vllm_config

    config = config or get_current_vllm_config()
    flags: dict[str, object] = {}
    for name, path in _FIELDS.items():
        with suppress(AttributeError):  # a feature that is off, or that this release lacks
            flags[name] = attrgetter(path)(config)
    if draft_of(config):
        flags["speculative-config"] = config.speculative_config.method
    if transfer := getattr(config, "kv_transfer_config", None):
        flags["kv-transfer-config"] = vars(transfer)
    if backend := flags.get("weight-transfer-config"):
        if backend == "sparse_nccl" and not module_exists(_SPARSE_PATCHES):
            backend = "sparse_nccl in this release"  # it writes straight into the parameters
        flags["weight-transfer-config"] = {"backend": backend}
    return flags


def require_plain_server(
    fix_id: str, reason: str, config: Any = None, cache_has_heads: bool = True
) -> None:
    if feature := obstacle(fix_id, server_flags(config), cache_has_heads):
        raise refusal(fix_id, reason, feature)
