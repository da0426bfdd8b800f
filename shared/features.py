"""The features of a server that cannot follow a layer which a fix has changed."""

import re
from collections.abc import Collection, Iterator, Mapping

from moepad.shared.expert_shares import PAD_EXPERTS
from moepad.shared.plan import PAD_HEADS, PAD_MAMBA_HEADS, REPLICATE_VISION

_CHECKPOINT_FORMATS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "pt", "npcache", "mistral"),
    "runai_streamer",
)
"""The load formats that go through each parameter's loader."""
_SHARDED_FORMATS = ("sharded_state", "runai_streamer_sharded")
"""Those that copy what an engine has saved, with a record of what that is."""
_TRANSFERS = ("nccl", "ipc", "inproc", "sparse_nccl", "sparse_disk")
"""The weight transfer backends that hand a checkpoint's tensors to those loaders."""
DRAFT_METHODS = ("mtp", "eagle", "eagle3", "dspark", "dflash", "draft_model")
"""The methods of speculative decoding that run a model beside padded heads."""
NIXL = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
"""These compare the two engines before they exchange anything."""
OWN_PAGES = ("SimpleCPUOffloadConnector", "OffloadingConnector")
"""These give each rank back the pages that it stored itself."""
_ACROSS_LAYOUTS = re.compile(
    r"canonical_layout\W+true|enforce_handshake_compat\W+false"
    r"|spec_name\W+(?!CPUOffloadingSpec)\w+|kv_connector_module_path\W+(?!none|null)\w",
    re.IGNORECASE,
)
"""The settings under which those connectors may take pages from an engine of another layout."""


def unknown_load(flags: Mapping[str, object], more_formats: Collection[str] = ()) -> str:
    """The way in for weights that is not known to pass through their loaders, if there is one."""
    known = (*_CHECKPOINT_FORMATS, *_SHARDED_FORMATS, "dummy", *more_formats)
    if (load_format := flags.get("load-format") or "auto") not in known:
        return f"--load-format {load_format}"
    if (own := flags.get("draft-load-format") or "auto") not in known:
        return f"{own} in the draft_load_config of --speculative-config"
    named = re.search(r"backend\W+([\w .-]+)", str(flags.get("weight-transfer-config")))
    if named and named[1] not in _TRANSFERS:
        return f"the weight transfer backend {named[1]}"
    return ""


def load_obstacle(flags: Mapping[str, object]) -> str:
    """Why routed experts cannot be resharded on this server, if the way they load is the cause."""
    unknown = unknown_load(flags, ("tensorizer",))
    return unknown and f"{unknown} is not known to pass weights through vLLM's MoE loader"


def _kv_cache_obstacle(flags: Mapping[str, object]) -> str:
    """The feature that would take the heads of a padded KV cache for the checkpoint's, if any."""
    if flags.get("kv-offloading-size"):
        backend = flags.get("kv-offloading-backend") or "native"
        if backend != "native":
            return f"--kv-offloading-backend {backend}"
    transfer = str(flags.get("kv-transfer-config") or "")
    connector = re.search(r"kv_connector\W+(?!None|null)(\w+)", transfer)
    if connector and connector[1] not in (*OWN_PAGES, *NIXL):
        return f"{connector[1]} in --kv-transfer-config"
    if setting := _ACROSS_LAYOUTS.search(transfer):
        return f"{re.split('[^a-z_]', setting[0])[0]} in --kv-transfer-config"
    return ""


def _heads_obstacles(flags: Mapping[str, object], cache_has_heads: bool) -> Iterator[str]:
    if (method := flags.get("speculative-config")) and method not in DRAFT_METHODS:
        yield f"{method} in --speculative-config"
    sharded = "sharded" in str(flags.get("load-format"))
    if method in ("mtp", "dspark") and sharded and not flags.get("draft-load-format"):
        # Saved shards hold the target alone.
        yield f"--load-format {flags['load-format']} beside a draft that has no draft_load_config"
    if cache_has_heads:
        yield _kv_cache_obstacle(flags)
    if flags.get("calculate-kv-scales"):
        yield "--calculate-kv-scales"
    if flags.get("model-impl") == "transformers":
        yield "--model-impl transformers"
    if str(flags.get("decode-context-parallel-size") or 1) != "1":
        yield "--decode-context-parallel-size"


def _obstacles(fix_id: str, flags: Mapping[str, object], cache_has_heads: bool) -> Iterator[str]:
    if fix_id == PAD_EXPERTS and "sharded" in str(flags.get("load-format")):
        # Stock's shards hold other experts, and every DP rank would read the same files.
        yield f"--load-format {flags['load-format']}"
    if fix_id == PAD_EXPERTS and flags.get("enable-lora"):
        yield "--enable-lora"
    if flags.get("enable-lora") and flags.get("fully-sharded-loras"):
        yield "--fully-sharded-loras"  # which cuts an adapter's rank and the hidden size by TP
    yield unknown_load(flags)
    if flags.get("quantization") == "bitsandbytes":
        yield "--quantization bitsandbytes"
    if fix_id in (PAD_HEADS, PAD_MAMBA_HEADS):
        yield from _heads_obstacles(flags, cache_has_heads)


def obstacle(fix_id: str, flags: Mapping[str, object], cache_has_heads: bool = True) -> str:
    """The first feature that the fix cannot follow, of those that are on.

    Flags go by their long names. `speculative-config` is the method of a draft that is a model.
    MLA's KV cache has no heads, so it is the same whatever is padded.
    """
    if fix_id == REPLICATE_VISION:
        return ""
    return next(filter(None, _obstacles(fix_id, flags, cache_has_heads)), "")
