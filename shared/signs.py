"""How a fault shows in a log."""

import re
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import NamedTuple

REFUSAL = "RefusedError: moepad: "
_AROUND = 1000
"""How much of a line, from a sign on, is read."""


class ModelPart(Enum):
    VOCABULARY = "vocabulary"
    VISION = "vision tower heads or MLP"
    SHARED_EXPERT = "shared expert"
    EXPERTS = "routed experts"
    ROUTER = "router"
    ALL_REDUCE = "all-reduce"
    MAMBA = "Mamba or linear-attention heads"
    DENSE = "dense MLP"
    ATTENTION = "attention heads"


class Sign(NamedTuple):
    words: str
    """As they stand in the line. They are searched for as they are, which is quick."""
    line: str = ""
    """A pattern that the line must match too."""
    after: str = ""
    """A pattern that the same process's traceback must match, where other code has the same
    words."""
    layer: ModelPart | None = None
    """Where that traceback must end."""
    unless: Callable[[str], bool] | None = None
    """Whether the line's own numbers rule the fault out."""


# Not in the name of a model's file, such as qwen3_moe.py: all of its layers are called from there.
IN_MOE = r"(?m)^(?!.*/models/).*(fused_moe|_moe\b|_moe_|moe_wna16|routed_experts)"

# The first that matches: a tower has attention and MLPs too, and a shared expert is an MLP.
_LAYERS = {
    ModelPart.VOCABULARY: r"vocab_parallel_embedding\.py",
    ModelPart.VISION: r"self\.(visual|vision\w*) = |(Vision|ViT)\w*\("
    r"|/(glm4_1v|qwen2_5_vl|qwen3_vl|\w*vit|siglip\w*|clip)\.py(?![\s\S]*/models/)",
    ModelPart.SHARED_EXPERT: r"self\.shared?_?(experts?|mlp)( =|\()|shared_experts\.py",
    ModelPart.EXPERTS: r"/fused_moe/|moe_wna16\.py",
    ModelPart.MAMBA: r"/mamba/|mamba_utils\.py|gdn_\w+\.py|GatedDeltaNet|self\.linear_attn\b",
    ModelPart.DENSE: r"MLP\w*\(|self\.(gate_up|up|down)_proj\b",
    ModelPart.ATTENTION: r"self\.(self_)?attn\b|Attention\w*\(|self\.(qkv|o|q|q_b|kv_b)_proj\b",
}
_LANGUAGE_MODEL = re.compile(r"self\.language_model\b|in init_vllm_registered_model")


def layer_of(traceback: str) -> ModelPart | None:
    inner = _LANGUAGE_MODEL.split(traceback)[-1]  # a multimodal model's own file builds it too
    return next((layer for layer, shape in _LAYERS.items() if re.search(shape, inner)), None)


def _surest_first(each: tuple[str, Sign]) -> tuple[bool, bool]:
    """A refusal quotes vLLM's words, and every layer has the same ones."""
    return REFUSAL not in each[1].words, each[1].layer is None


def first_shown(
    line: str, frames: Iterable[str], signs: Sequence[tuple[str, Sign]]
) -> tuple[str, Sign, str] | None:
    """The finding's id, its sign, and the text around that. `frames` are the lines of the traceback
    that leads to `line`."""
    present = [(name, sign) for name, sign in signs if sign.words in line]
    if not present:
        return None
    traceback = "\n".join(frames)
    layer = layer_of(traceback)
    for name, sign in sorted(present, key=_surest_first):
        at = line.index(sign.words)
        near = line[max(at - 300, 0) : at + _AROUND]
        if (
            sign.layer in (None, layer)
            and re.search(sign.line, near)
            and not (sign.unless and sign.unless(near))
            and re.search(sign.after, f"{traceback}\n{near}")
        ):
            return name, sign, near
    return None


def fits_marlins_tiles(line: str) -> bool:
    """It has the same words for other faults, such as a group size that it has no kernel for."""
    sizes = re.search(r"MKN = \[\d+, (\d{1,9}), (\d{1,9})\]", line)
    left = sorted(int(size) % 128 for size in sizes.groups()) if sizes else None
    return left in ([0, 0], [0, 64])


def differ_by_a_factor(line: str) -> bool:
    """Such a tensor is packed or fused in another way. A cut group leaves only a few over."""
    sizes = re.search(r"tensor a \(([1-9]\d{0,9})\).{0,40}tensor b \(([1-9]\d{0,9})\)", line)
    small, large = sorted(map(int, sizes.groups())) if sizes else (1, 1)
    return large % small == 0 and large - small > 2


def cut_in(layer: ModelPart) -> tuple[Sign, ...]:
    """What any parallel layer says of a size that TP, its groups or its kernel cannot cut."""
    return (
        Sign("divisible ", r"divisible by\D{0,50}\d", layer=layer),
        Sign("assert ", r"assert .{0,80} % \S{0,40}(tp|world|group)_size", layer=layer),
        Sign("size is not aligned with the quantized weight shape", layer=layer),
        Sign("Invalid thread config", layer=layer, unless=fits_marlins_tiles),
    )


_CUT_BLOCK = "is not divisible by weight quantization block_"
AT_BUILD = {
    "shared-expert-split": (Sign(_CUT_BLOCK, "partition", layer=ModelPart.SHARED_EXPERT),),
    "fp8-block-split": (Sign(_CUT_BLOCK, "gate's and up's|down's weight"),),
    "w4a8-alignment": (Sign("must be divisible by 256", after="w4a8_fp8"),),
}
"""The findings without a fix of their own name at which vLLM stops while it builds the model."""
