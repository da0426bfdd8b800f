"""How much memory a GPU has."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from moepad.preflight.inputs.gpus import CHIPS, Gpu

_BY_SIZE = {
    (288,): "b300 gb300 mi355x mi350x",
    (256,): "mi325x",
    (192,): "b200 gb200 mi300x mi308x",
    (141,): "h200",
    (128,): "dgxspark gb10",
    (96,): "rtxpro6000",
    (48,): "a40 rtxa6000 l40s l40 l20 rtx6000ada",
    (32,): "rtx5090",
    (24,): "a30 a10 a10g rtx3090 l4 rtx4090",
    (96, 144): "gh200",
    (96, 141): "h20",
    (80,): "h100 h800",
    (40, 80): "a100 a800",
}
GIB = {name: sizes for sizes, names in _BY_SIZE.items() for name in names.split()}
"""As sold. A driver reports a little less."""
_NVL = {"h100": 94, "h800": 94}
_STATED = re.compile(r"(?<![a-z\d])(\d{1,7})\s*(mi?b|gi?b?)(?![a-z\d])", re.ASCII)


class Memory(NamedTuple):
    """A GPU's memory in GiB. The two differ where a name stands for GPUs of several sizes."""

    least: float
    most: float


def _of_any(sizes: Iterable[float]) -> Memory:
    sizes = list(sizes)
    return Memory(min(sizes), max(sizes))


def memory_of(asked: str | None, card: Gpu | None) -> Memory:
    """`asked` is what the operator called the GPU. `card` is None if it is not modelled."""
    words = (asked or "").lower()
    if stated := _STATED.findall(words):
        size, unit = stated[-1]
        return _of_any([int(size) / (1024 if unit[0] == "m" else 1)])
    if card is None:  # only what no known GPU holds is worth a warning
        return Memory(max(map(max, _BY_SIZE)), math.inf)
    if re.search(r"\b(sm|gfx)\d", words) or (asked is None and card.rocm):  # only its chip is known
        return _of_any(size for name in CHIPS[card.chip] for size in GIB[name])
    if card.name in _NVL and "nvl" in words:
        return _of_any([_NVL[card.name]])
    if card.name in _NVL and asked is None:
        return _of_any([*GIB[card.name], _NVL[card.name]])
    return _of_any(GIB[card.name])
