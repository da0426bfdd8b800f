"""The features of a server that cannot follow a layer which a fix has changed."""

import re
from collections.abc import Collection, Mapping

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
_WITH_HEADS = ("speculative-config", "kv-transfer-config", "kv-offloading-size")


def unknown_load(flags: Mapping[str, object], more_formats: Collection[str] = ()) -> str:
    """The way in for weights that is not known to pass through their loaders, if there is one."""
    load_format = flags.get("load-format") or "auto"
    if load_format not in (*_CHECKPOINT_FORMATS, *_SHARDED_FORMATS, "dummy", *more_formats):
        return f"--load-format {load_format}"
    named = re.search(r"backend\W+([\w .-]+)", str(flags.get("weight-transfer-config")))
    if named and named[1] not in _TRANSFERS:
        return f"the weight transfer backend {named[1]}"
    return ""


def load_obstacle(flags: Mapping[str, object]) -> str:
    """Why routed experts cannot be resharded on this server, if the way they load is the cause."""
    unknown = unknown_load(flags, ("tensorizer",))
    return unknown and f"{unknown} is not known to pass weights through vLLM's MoE loader"


def obstacle(fix_id: str, flags: Mapping[str, object]) -> str:
    """The first flag that the fix cannot follow, of those that are on. They go by their long names,
    and `speculative-config` is on only for a draft that is a model."""
    load_format, unknown = flags.get("load-format") or "auto", unknown_load(flags)
    found = {
        "--enable-lora": flags.get("enable-lora"),
        unknown: unknown,
        "--quantization bitsandbytes": flags.get("quantization") == "bitsandbytes",
    }
    if fix_id == PAD_EXPERTS and "sharded" in str(load_format):
        # Stock's shards hold other experts, and every DP rank would read the same files.
        return f"--load-format {load_format}"
    if fix_id in (PAD_HEADS, PAD_MAMBA_HEADS):
        found |= {f"--{name}": flags.get(name) for name in (*_WITH_HEADS, "calculate-kv-scales")}
        shares = str(flags.get("decode-context-parallel-size") or 1)
        found["--model-impl transformers"] = flags.get("model-impl") == "transformers"
        found["--decode-context-parallel-size"] = shares != "1"
    return next((name for name, on in found.items() if on and fix_id != REPLICATE_VISION), "")
