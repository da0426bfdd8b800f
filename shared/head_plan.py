"""The planner for heads. It is pure.

A slot is a KV head with its query heads, or with an equal part of them. Every rank gets as many
slots, and those left over hold zeros. Their values are zero, so they add nothing to the output,
whatever a quantised projection makes of a zero.
"""

from collections.abc import Sequence
from enum import Enum
from itertools import count
from math import lcm
from typing import NamedTuple

from moepad.shared.linear_formats import LinearFormat
from moepad.shared.padding import round_up
from moepad.shared.plan import PAD_HEADS, PAD_MAMBA_HEADS, columns_of


class Mixer(str, Enum):
    ATTENTION = "attention"
    GLOBAL_ATTENTION = "full attention"
    SLIDING_ATTENTION = "sliding-window attention"
    MLA = "MLA"
    GROUPED_MLA = "grouped MLA"
    """DeepSeek-V4's: all heads share one KV head, and each group has an output projection."""
    GATED_DELTA_NET = "Gated DeltaNet"
    MAMBA = "Mamba"
    KDA = "KDA"

    @property
    def has_state(self) -> bool:
        return self in (Mixer.GATED_DELTA_NET, Mixer.MAMBA, Mixer.KDA)

    @property
    def keeps_groups(self) -> bool:
        """Whether a group must stay on one rank. A state's norm and layout go by group."""
        return self.has_state or self is Mixer.GROUPED_MLA

    @property
    def is_cached(self) -> bool:
        """Whether the KV cache or the state is laid out by head. MLA's is the same for all."""
        return self not in (Mixer.MLA, Mixer.GROUPED_MLA)

    @property
    def fix_id(self) -> str:
        return PAD_MAMBA_HEADS if self.has_state else PAD_HEADS


class Heads(NamedTuple):
    """Those of one kind of layer, in the checkpoint."""

    mixer: Mixer
    groups: int
    """KV heads, or whatever else several heads share."""
    heads: int
    columns: int
    """Of the output projection, for each head."""
    head_rows: int
    group_rows: int
    """Of the input projections, for each head and for each group."""
    format: LinearFormat
    replicates: bool = False
    """Whether stock vLLM gives several ranks the same group."""
    chunks: int = 0
    """If the checkpoint has them in so many chunks, each of which must stay on one rank."""

    def stay_whole(self, groups: int, heads: int) -> bool:
        """Whether a rank with so many keeps every quantisation group and block whole."""
        rows = self.format.rows
        cut_rows = heads * self.head_rows % rows or groups * self.group_rows % rows
        return not (heads * self.columns % self.format.columns or cut_rows)


class HeadPlan(NamedTuple):
    mixer: Mixer
    reason: str
    groups: int
    heads: int
    """Both as in the checkpoint."""
    ranks: int
    parts: int
    """Over how many slots a group's heads are spread."""
    unit: int
    """How many slots stay together."""
    slots: int
    """On each rank."""

    @property
    def slot_heads(self) -> int:
        return self.heads // self.groups // self.parts

    @property
    def padded(self) -> tuple[int, int]:
        """The groups and the heads that vLLM is told of."""
        return self.slots * self.ranks, self.slots * self.ranks * self.slot_heads

    def held(self, rank: int) -> range:
        """The checkpoint's slots on a rank."""
        return columns_of(self.groups * self.parts, self.ranks, rank, self.unit)

    def held_groups(self, rank: int) -> range:
        slots = self.held(rank)
        return range(slots.start // self.parts, -(-slots.stop // self.parts))


def why_unfit(heads: Heads, ranks: int) -> str:
    """Why stock vLLM cannot run them on so many TP ranks. Empty if it can."""
    kind = heads.mixer.value
    if heads.heads % ranks:
        return f"{heads.heads} {kind} heads do not divide among {ranks} TP ranks"
    shares = heads.replicates or (heads.mixer is Mixer.MAMBA and heads.groups == 1)
    if heads.groups % ranks and not (shares and ranks % heads.groups == 0):
        groups = f"groups of {kind} heads" if heads.mixer.keeps_groups else "key-value heads"
        return f"{heads.groups} {groups} do not fit {ranks} TP ranks"
    own = heads.heads // ranks
    if heads.mixer.has_state:  # whose gates vLLM may replicate
        heads = heads._replace(head_rows=heads.columns)
    if ranks > 1 and not heads.stay_whole(max(heads.groups // ranks, 1), own):
        return f"{own} {kind} heads on a rank would cut the projections' quantisation groups"
    return ""


def _fewest_slots(heads: Heads, ranks: int, reason: str) -> HeadPlan:
    members = heads.heads // heads.groups
    most = 1 if heads.mixer.keeps_groups or heads.chunks else ranks // heads.groups
    fitting = (
        n for n in range(most, 1, -1) if not members % n and heads.stay_whole(1, members // n)
    )
    parts = next(fitting, 1)
    chunk = heads.groups // (heads.chunks or heads.groups) or 1
    unit = next(n for n in count(chunk, chunk) if heads.stay_whole(n, n * members // parts))
    slots = round_up(len(columns_of(heads.groups * parts, ranks, 0, unit)), unit)
    if heads.mixer in (Mixer.MLA, Mixer.GROUPED_MLA):  # every MLA kernel takes a power of two
        slots = round_up(1 << (slots - 1).bit_length(), unit)
    if heads.mixer is Mixer.KDA:  # its gates, one for each head, must leave the rows aligned
        slots = round_up(slots, lcm(8, unit))
    return HeadPlan(heads.mixer, reason, heads.groups, heads.heads, ranks, parts, unit, slots)


def plan_heads(kinds: Sequence[Heads], ranks: int) -> list[HeadPlan]:
    """A plan for each kind of layer that needs one. The kinds of attention are padded together.
    Those with as many heads keep as many: the config or a backend may have one number for all."""
    plans: list[HeadPlan] = []
    for has_state in (False, True):
        alike = [heads for heads in kinds if heads.mixer.has_state == has_state]
        if reason := next(filter(None, (why_unfit(heads, ranks) for heads in alike)), ""):
            fewest = [_fewest_slots(heads, ranks, reason) for heads in alike]
            for plan in fewest:
                equal = [each for each in fewest if each.heads == plan.heads]
                step = lcm(*(each.slot_heads * each.unit for each in equal))
                own = round_up(max(each.slots * each.slot_heads for each in equal), step)
                plans.append(plan._replace(slots=own // plan.slot_heads))
    return plans


def working_sizes(heads: int, groups: int, most: int = 64) -> list[int]:
    """The TP sizes that vLLM's common attention takes without padding."""
    sizes = (n for n in range(1, most + 1) if heads % n == 0)
    return [n for n in sizes if groups % n == 0 or n % groups == 0]
