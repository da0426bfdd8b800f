"""The sizes of a padded MoE layer: logical, live on one rank, and allocated.

Plain integers throughout. docs/fixes.md explains the terms.
"""

from dataclasses import dataclass
from enum import Enum

MXFP4_GROUP = 32
NVFP4_GROUP = 16


class LayoutError(ValueError):
    """Sizes that no layer can have."""


class Sharding(Enum):
    """How a loader cuts the intermediate size into ranks."""

    EVEN = "even"
    """Equal shards, blind to quantisation groups: vLLM's common loader."""
    BLOCKWISE = "blockwise"
    """Whole groups, as many as the fullest rank needs, the last ranks short: gpt-oss."""
    BALANCED = "balanced"
    """Whole groups, no rank more than one group from another: `split-quant-group`."""


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def round_down(size: int, multiple: int) -> int:
    return size // multiple * multiple


def shard(
    logical: int,
    ranks: int,
    rank: int,
    sharding: Sharding = Sharding.EVEN,
    group: int = MXFP4_GROUP,
) -> range:
    """The checkpoint's columns that `rank` holds."""
    if min(logical, ranks, group) < 1:
        raise LayoutError(f"size {logical}, {ranks} ranks and group {group} must all be positive")
    if not 0 <= rank < ranks:
        raise LayoutError(f"there is no rank {rank} among {ranks} ranks")
    if sharding is Sharding.EVEN:
        if logical % ranks:
            raise LayoutError(f"size {logical} does not divide into {ranks} equal shards")
        return range(rank * logical // ranks, (rank + 1) * logical // ranks)
    if logical % group:
        raise LayoutError(f"size {logical} is no whole number of groups of {group}")
    groups = logical // group
    if sharding is Sharding.BLOCKWISE:
        step = -(-groups // ranks) * group
        return range(min(rank * step, logical), min((rank + 1) * step, logical))
    each, spare = divmod(groups, ranks)
    first = rank * each + min(rank, spare)
    return range(first * group, (first + each + (rank < spare)) * group)


def splits_group(logical: int, ranks: int, group: int) -> bool:
    """Whether equal shards would cut through a quantisation group."""
    return ranks > 1 and logical % (ranks * group) != 0


def fits_whole_groups(logical: int, ranks: int, group: int, allocated: int) -> bool:
    """Whether every rank gets at least one whole group, and its share fits in `allocated`."""
    if logical % group or logical // group < ranks:
        return False
    return len(shard(logical, ranks, 0, Sharding.BALANCED, group)) <= allocated


@dataclass(frozen=True)
class Extent:
    """One dimension of the experts on one rank. Live columns come first, then the padding."""

    logical: int
    """The size in the checkpoint, before sharding."""
    live: int
    """The columns that hold checkpoint data on this rank."""
    allocated: int
    """The size of the tensor that the kernel sees."""

    def __post_init__(self) -> None:
        if not 0 <= self.live <= self.logical:
            raise LayoutError(f"{self.live} live columns cannot come from {self.logical}")
        if self.live > self.allocated:
            raise LayoutError(f"{self.live} live columns do not fit in {self.allocated}")

    @property
    def pad(self) -> int:
        return self.allocated - self.live


@dataclass(frozen=True)
class Padding:
    """Both dimensions of one layer's experts on one rank."""

    hidden: Extent
    intermediate: Extent

    @classmethod
    def of(
        cls,
        hidden: int,
        intermediate: int,
        *,
        hidden_allocated: int,
        intermediate_allocated: int,
        ranks: int = 1,
        rank: int = 0,
        sharding: Sharding = Sharding.EVEN,
        group: int = MXFP4_GROUP,
    ) -> "Padding":
        """`ranks` is the MoE's own TP size: 1 under EP, otherwise TP x DP x PCP."""
        live = len(shard(intermediate, ranks, rank, sharding, group))
        return cls(
            Extent(hidden, hidden, hidden_allocated),
            Extent(intermediate, live, intermediate_allocated),
        )

    @property
    def hidden_pad(self) -> int:
        return self.hidden.pad

    @property
    def intermediate_pad(self) -> int:
        return self.intermediate.pad


def emitted_width(hidden: Extent, *, unpadded_output: bool) -> int:
    """The columns that experts write. TRT-LLM's MXFP4 experts drop the padding; others keep it."""
    return hidden.live if unpadded_output else hidden.allocated


def lost_channels(hidden: int, ranks: int, shards: int) -> int:
    """Those that no TP rank takes, if each takes the hidden size over the experts' `shards`."""
    return hidden - hidden // shards * ranks
