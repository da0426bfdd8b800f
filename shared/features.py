"""The features of a server that cannot follow padded heads, dense layers, vocabulary or experts."""

from collections.abc import Mapping

from moepad.shared.expert_shares import PAD_EXPERTS
from moepad.shared.plan import PAD_HEADS, PAD_MAMBA_HEADS, REPLICATE_VISION

_LOAD_FORMATS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "pt", "npcache", "mistral"),
    *("runai_streamer", "dummy", "sharded_state", "runai_streamer_sharded"),
)
"""They go through each parameter's loader, or copy what such an engine has saved."""
_WITH_HEADS = ("speculative-config", "kv-transfer-config", "kv-offloading-size")


def obstacle(fix_id: str, flags: Mapping[str, object]) -> str:
    """The first flag that the fix cannot follow, of those that are on. They go by their long names,
    and `speculative-config` is on only for a draft that is a model."""
    load_format = flags.get("load-format") or "auto"
    found = {
        "--enable-lora": flags.get("enable-lora"),
        f"--load-format {load_format}": load_format not in _LOAD_FORMATS,
        "--quantization bitsandbytes": flags.get("quantization") == "bitsandbytes",
        "the sharded_rdt weight transfer backend": "sharded_rdt"
        in str(flags.get("weight-transfer-config")),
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
