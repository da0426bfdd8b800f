"""How far vLLM pads a layer's experts, and which columns each rank really holds."""

from typing import NamedTuple

from moepad.preflight.errors import NoBackendError, SizeRefusedError
from moepad.preflight.inputs.families import GPT_OSS
from moepad.preflight.inputs.quant import FP8_BLOCK, GROUPS
from moepad.preflight.names import All2All, Backend, Format, Method, Storage
from moepad.preflight.rules.backend import choose_backend, keeps_whole_blocks
from moepad.preflight.rules.deployment import Choice, Deployment, Sizes
from moepad.preflight.rules.rounding import AFTER_LOADING, AT_CREATION, Rounding
from moepad.shared.alignment import deal
from moepad.shared.padding import MXFP4_GROUP, Extent, Sharding, round_up, shard

LOW_LATENCY_HIDDEN = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)


class StockLayer(NamedTuple):
    """A MoE layer as stock vLLM would build it."""

    d: Deployment
    backend: Choice
    created: Sizes
    """What the loader writes into."""
    allocated: Sizes
    """What the kernel sees."""
    live: tuple[int, ...]
    """The intermediate columns of the checkpoint on each shard."""
    own_widths: tuple[int, ...] = ()
    """What each shard allocates, where `align-shards` lets them differ and take turns."""

    @property
    def hidden(self) -> Extent:
        return Extent(self.d.model.hidden, self.d.model.hidden, self.allocated.hidden)

    @property
    def fullest(self) -> Extent:
        """The intermediate size on the rank with the least padding."""
        return Extent(self.d.model.intermediate, max(self.live), self.allocated.intermediate)

    def gib(self, hidden: int, intermediate: int) -> float:
        """What experts of this size take on the GPU that has the most of them."""
        d = self.d
        experts = -(-(d.model.experts + d.serve.redundant_experts) // d.layout.ep)
        matrices = (2 + d.model.gated) * experts * -(-d.model.moe_layers // d.layout.pp)
        return matrices * hidden * intermediate * d.quant.bytes_per_weight / 2**30

    @property
    def padding_gib(self) -> tuple[float, ...]:
        """For each shard."""
        if widths := self.own_widths:
            hidden, ranks = self.d.model.hidden, len(widths)
            lost = self.gib(self.allocated.hidden, sum(widths)) - self.gib(hidden, sum(self.live))
            return (lost / ranks,) * ranks
        whole = self.gib(*self.allocated)
        return tuple(whole - self.gib(self.d.model.hidden, live) for live in self.live)


def build_layer(d: Deployment) -> StockLayer:
    if d.built_intermediate % d.layout.shards:
        raise SizeRefusedError(
            f"the intermediate size {d.built_intermediate} does not divide into {d.layout.shards} "
            "shards"
        )
    backend = choose_backend(d)
    if d.quant.storage is Storage.MXFP8 and d.shard % MXFP4_GROUP:
        raise SizeRefusedError(f"a shard of {d.shard} is no whole number of groups of 32")
    if backend.name is Backend.DEEPGEMM_MEGA_MOE:
        whole = Sizes(d.hidden, d.shard)
        return StockLayer(d, backend, whole, whole, (d.shard,))
    blocks = FP8_BLOCK if keeps_whole_blocks(d) else 1
    asked = Sizes(all2all_hidden(d), round_up(d.shard, blocks))
    created = _round(d, backend, asked, AT_CREATION)
    in_blocks = d.quant.format is Format.FP8_BLOCK  # Never padded once it has loaded.
    allocated = created if in_blocks else _round(d, backend, created, AFTER_LOADING)
    live = tuple(min(width, created.intermediate) for width in _live(d))
    return StockLayer(d, backend, created, allocated, live)


def _round(
    d: Deployment, backend: Choice, sizes: Sizes, rules: dict[Storage, tuple[Rounding, ...]]
) -> Sizes:
    for rule in rules.get(d.quant.storage, ()):
        if (not rule.backends or d.has(backend.name, rule.backends)) and rule.when.holds(d):
            return Sizes(
                round_up(sizes.hidden, rule.hidden), round_up(sizes.intermediate, rule.intermediate)
            )
    return sizes


def all2all_hidden(d: Deployment) -> int:
    hidden = d.hidden
    if d.all2all in (All2All.DEEPEP_HT, All2All.DEEPEP_V2):
        return round_up(hidden, 256)
    if d.all2all in (All2All.DEEPEP_LL, All2All.NIXL):
        if hidden > LOW_LATENCY_HIDDEN[-1]:
            raise NoBackendError(f"this all2all backend has no kernel for hidden size {hidden}")
        return min(size for size in LOW_LATENCY_HIDDEN if size >= hidden)
    return hidden


def shards_by_group(d: Deployment) -> bool:
    """Whether gpt-oss's own loader, which cuts between MXFP4 groups, reads the weights."""
    own_loader = d.model.family is GPT_OSS and d.quant.method in (Method.NATIVE, Method.QUARK)
    return (
        own_loader
        and d.quant.storage is Storage.MXFP4
        and d.model.intermediate % GROUPS[Storage.MXFP4] == 0
    )


def _live(d: Deployment) -> tuple[int, ...]:
    if d.aligned:
        size, ranks = d.model.intermediate, d.layout.shards
        return tuple(len(deal(size, ranks, rank, d.quant.unit)) for rank in range(ranks))
    if keeps_whole_blocks(d):
        return live_widths(d, Sharding.BLOCKWISE, FP8_BLOCK)
    return live_widths(d, Sharding.BLOCKWISE if shards_by_group(d) else Sharding.EVEN)


def live_widths(
    d: Deployment, sharding: Sharding, group: int = GROUPS[Storage.MXFP4]
) -> tuple[int, ...]:
    size, ranks = d.model.intermediate, d.layout.shards
    return tuple(len(shard(size, ranks, rank, sharding, group)) for rank in range(ranks))
