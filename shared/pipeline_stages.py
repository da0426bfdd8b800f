"""What passes between pipeline stages, and where they may start if layers share an indexer.

In GLM-5.2, one layer in four selects the top-k tokens, and the others attend to what it selected.
"""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

from moepad.shared.linear_formats import Config

PARTITION = "VLLM_PP_LAYER_PARTITION"
FINDING = "pipeline-shared-topk"


def stage_of(model: Any) -> Any:
    """The module that runs this stage's decoder layers, or None."""
    wanted = ("start_layer", "layers", "make_empty_intermediate_tensors")
    return next((x for x in model.modules() if all(hasattr(x, name) for name in wanted)), None)


def received_by(stage: Any) -> set[str]:
    """The names of the tensors that such a module gets from the stage before."""
    import torch

    return set(stage.make_empty_intermediate_tensors(1, torch.float32, "meta").tensors)


def sharing_layers(text: Config, layers: int) -> frozenset[int]:
    """The layers that have no indexer of their own, by a language model's config."""
    if not text.get("index_topk"):
        return frozenset()
    kinds = text.get("indexer_types") or text.get("index_topk_pattern")
    if kinds:
        return frozenset(n for n, kind in enumerate(kinds[:layers]) if kind in ("shared", "S"))
    every, offset = text.get("index_topk_freq") or 1, text.get("index_skip_topk_offset")
    first = 2 if offset is None else offset
    return frozenset(n for n in range(layers) if n >= first and (n + 1 - first) % every)


def first_layers(layers: int, stages: int, partition: str = "") -> list[int]:
    """Of each stage but the first. vLLM gives the layers that are left over to the stages before
    the last."""
    each, left = divmod(layers, stages)
    counts = [each + (stages - 1 - left <= n < stages - 1) for n in range(stages)]
    with suppress(ValueError):  # vLLM refuses such a partition itself
        counts = [int(count) for count in partition.split(",")] if stages > 1 else counts
    return list(accumulate(counts[:-1]))


def _nearest(rising: list[int], wanted: int) -> int:
    place = bisect_left(rising, wanted)
    return min(rising[max(place - 1, 0) : place + 1], key=lambda each: abs(each - wanted))


def cure(sharing: frozenset[int], layers: int, firsts: Sequence[int]) -> str:
    """The partition that moves each stage's start to the nearest layer with an indexer."""
    free = [n for n in range(1, layers) if n not in sharing] or [0]
    starts = [0, *(_nearest(free, first) for first in firsts), layers]
    counts = [end - start for start, end in pairwise(starts)]
    if not sharing or 0 in counts:
        return f"Use fewer stages, or have {PARTITION} start each on a layer that has an indexer"
    return f"Set {PARTITION}={','.join(map(str, counts))}"


def fault(first: int) -> str:
    return (
        f"the pipeline stage from layer {first} attends to the top-k tokens of an earlier stage's "
        "indexer, which vLLM does not send on"
    )
