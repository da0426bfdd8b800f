"""What TP does to a vision tower."""

from moepad.preflight.rules.deployment import Deployment
from moepad.shared.architectures import tower_misfit

TOWERS_THAT_COPE = ("gemma4", "kimi_k25", "kimi_k3")
"""vLLM gives each rank the whole, always or where TP does not divide the heads."""


def cuts_tower(d: Deployment) -> bool:
    flags = d.serve.other_flags
    return flags.get("mm-encoder-tp-mode") != "data" and not flags.get("language-model-only")


def why_tower_unfit(d: Deployment) -> str:
    model_type, sizes = d.model.around.tower
    outer = {"model_type": model_type, "vision_config": dict(sizes)}
    return tower_misfit(outer, d.layout.tp, d.release >= 26) if cuts_tower(d) else ""


def tower_ranks(d: Deployment) -> int:
    """Over how many GPUs vLLM spreads the vision tower."""
    model_type, sizes = d.model.around.tower
    uneven = any(size % d.layout.tp for key, size in sizes if key.endswith("heads"))
    whole = model_type == "gemma4" or uneven or why_tower_unfit(d) or not cuts_tower(d)
    return 1 if whole else d.layout.tp
