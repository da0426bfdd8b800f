"""Has NIXL refuse an engine that holds other heads, or the same heads in other places.

NIXL compares a hash of the two configs, in which the heads are only a count. Qwen3-235B has six KV
heads once it is padded for TP3 or for TP6, but in different orders.
"""

import copy
import hashlib
from importlib import import_module
from typing import Any

from moepad.load_fix.reshard import features
from moepad.shared.features import NIXL
from moepad.shared.fix import Function, Patch
from moepad.shared.head_plan import HeadPlan
from moepad.shared.padded_heads import padded_heads, plans_of
from moepad.shared.patching import module_exists

_METADATA = "vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata"
_HASH = "compute_nixl_compatibility_hash"


def _places(config: Any) -> list[tuple[object, ...]]:
    """What decides which heads each rank has in its cache. Empty if they are vLLM's own."""
    plans = (*plans_of(config.model_config), *plans_of(features.draft_of(config)))
    return [(plan.mixer.value, *plan[2:]) for plan in plans if plan.mixer.is_cached]


def _as_unpadded(config: Any) -> Any:
    """MLA's cache is the same however its heads are padded, so its hash stays stock's."""
    given = padded_heads(vars(config.model_config.hf_text_config)).given
    if not (count := given.get("num_key_value_heads")):
        return config
    config, model = copy.copy(config), copy.copy(config.model_config)
    vars(model)["get_total_num_kv_heads"] = lambda: count
    vars(config)["model_config"] = model
    return config


def _wrap_hash(original: Function) -> Function:
    def compatibility_hash(vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        stock = original(_as_unpadded(vllm_config), *args, **kwargs)
        places = _places(vllm_config)
        return hashlib.sha256(f"{stock}{places}".encode()).hexdigest() if places else stock

    return compatibility_hash


def require_handshake(config: Any, plan: HeadPlan) -> None:
    """Refuses NIXL on a vLLM that compares its engines in some other way."""
    if getattr(config.kv_transfer_config, "kv_connector", None) not in NIXL:
        return
    function = module_exists(_METADATA) and getattr(import_module(_METADATA), _HASH, None)
    if not hasattr(function, "__wrapped__"):
        raise features.refusal(plan.mixer.fix_id, plan.reason, "NIXL in this release")


PATCHES = (Patch(_METADATA, _HASH, _wrap_hash, ("vllm_config",), optional=True),)
