"""Adapters for attention weights that vLLM uses somewhere else than in their own layer.

Gemma-4's global layers have no `v_proj`, and vLLM loads `k_proj` as both K and V. Through 0.33 it
adds an adapter of `k_proj` to K alone. Here V gets the same adapter.

MLA decodes with matrices that it makes from `kv_b_proj` at load, and prefills with that layer as it
was before LoRA wrapped it. Through 0.34 neither gets the layer's adapter, and from 0.35 only the
first does. Applying it would take our code in every call, so such an adapter is refused.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from moepad.shared import fix_log
from moepad.shared.fix import Fault, Function, ModelBuild, Patch
from moepad.shared.formats import is_a


def _takes_values_from_keys(attention: Any) -> bool:
    return (
        is_a(type(attention), "Gemma4Attention")
        and getattr(attention.config, "attention_k_eq_v", False)
        and not attention.is_sliding
        and not attention.is_kv_shared_layer
    )


def _base(linear: Any) -> Any:
    return getattr(linear, "base_layer", linear)


def _adapted_without_values(model: Any) -> list[Any]:
    """The `qkv_proj` layers whose V needs K's adapter, unless vLLM has named that for it."""
    found = (_base(each.qkv_proj) for each in model.modules() if _takes_values_from_keys(each))
    return [each for each in found if not hasattr(each, "lora_packed_modules")]


def _applies_adapter(mla: Any) -> bool:
    """Whether its decode has a LoRA layer, and its prefill goes the same way. Sparse MLA's can."""
    if not (hasattr(_base(mla.kv_b_proj), "is_mla_kv_b_proj") and mla.impl.is_sparse):
        return False
    return mla.prefill_backend is None or mla._vllm_config.attention_config.sparse_mla_force_mqa


def _partly_adapted(model: Any) -> list[Any]:
    """The `kv_b_proj` layers whose adapter some tokens would miss."""
    latent = (each for each in model.modules() if is_a(type(each), "MLAAttention"))
    return [_base(each.kv_b_proj) for each in latent if not _applies_adapter(each)]


def _names(manager: Any, linears: list[Any]) -> list[str]:
    """Of those that take adapters. `--lora-target-modules` may have left some out."""
    return [name for name, each in manager.modules.items() if _base(each) in linears]


def _ignored(manager: Any, adapter: Any) -> str:
    """The first layer that the adapter changes, and for which vLLM would leave it out."""
    for name in _names(manager, _partly_adapted(manager.model)):
        own = manager._get_lora_layer_weights(adapter, name)
        if own and own.lora_a.any() and own.lora_b.any():
            return name
    return ""


def _for_values(manager: Any, adapter: Any) -> dict[str, Any]:
    """What the adapter has for each `k_proj`, by the name of the `v_proj` that it lacks."""
    missing = {}
    for name in _names(manager, _adapted_without_values(manager.model)):
        _, keys, values = manager.packed_modules[name]
        own = manager._get_lora_layer_weights(adapter, keys)
        if own and not manager._get_lora_layer_weights(adapter, values):
            missing[values] = own
    return missing


def _wrap(fix_id: str, original: Function) -> Function:
    def load_adapter(worker: Any, lora_request: Any, *args: Any, **kwargs: Any) -> Any:
        adapter = original(worker, lora_request, *args, **kwargs)
        if name := fix_log.decide(fix_id, lambda: _ignored(worker._adapter_manager, adapter)):
            raise ValueError(
                f"moepad: {fix_id}: the adapter '{lora_request.lora_name}' changes {name}. "
                "vLLM's MLA would leave that out for some or all tokens, with no error. Merge the "
                "adapter into the checkpoint. To serve only the rest of it, name the other layers "
                "in --lora-target-modules."
            )
        missing = fix_log.decide(fix_id, lambda: _for_values(worker._adapter_manager, adapter))
        for name, own in (missing or {}).items():
            adapter.loras[name] = own
            effect = "LoRA adapters of k_proj also reach V in the layers that have no v_proj"
            fix_log.took_effect(fix_id, name, effect)
        return adapter

    return load_adapter


def faults(build: ModelBuild) -> Iterator[Fault]:
    if _adapted_without_values(build.model):
        yield Fault("an adapter of k_proj does not reach V where that is K too", certain=False)
    if _partly_adapted(build.model):
        yield Fault("an adapter of kv_b_proj is left out for some or all tokens", certain=False)


def patch(fix_id: str) -> Patch:
    name = "WorkerLoRAManager._load_adapter"
    return Patch("vllm.lora.worker_manager", name, partial(_wrap, fix_id), ("self", "lora_request"))
