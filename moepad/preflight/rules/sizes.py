"""How far vLLM pads a layer's experts, and which columns each rank really holds."""

from math import gcd
from typing import NamedTuple

from moepad.preflight.errors import NoBackendError, SizeRefusedError
from moepad.preflight.inputs.quant import FP8_BLOCK, GROUPS
from moepad.preflight.names import All2All, Backend, Chip, Format, Method, Storage
from moepad.preflight.rules.backend import choose_backend, keeps_whole_blocks, refines_blocks
from moepad.preflight.rules.deployment import Choice, Deployment
from moepad.preflight.rules.integers import falls_back, misplaces_zero_points
from moepad.preflight.rules.rounding import AFTER_LOADING, AT_CREATION, Rounding
from moepad.shared.features import load_obstacle
from moepad.shared.formats import FLOAT, ModelLoader
from moepad.shared.kernels import BY_BACKEND
from moepad.shared.padding import MXFP4_GROUP, Extent, Sharding, round_up, shard
from moepad.shared.plan import OWN_LOADER, Built, Layer, Sizes

LOW_LATENCY_HIDDEN = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)


def experts_gib(d: Deployment, hidden: int, intermediate: float) -> float:
    """What experts of this size take on the GPU that has the most of them."""
    experts = -(-(d.model.experts + d.serve.redundant_experts) // d.layout.ep)
    matrices = (2 + d.model.gated) * experts * -(-d.model.moe_layers // d.layout.pp)
    return matrices * hidden * intermediate * d.quant.bytes_per_weight / 2**30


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

    @property
    def built(self) -> Built:
        """This layer in the form that the planner takes."""
        d, name, unit = self.d, self.backend.name.value, self.d.quant.encoding.unit
        finer = falls_back(d) or refines_blocks(d)
        slow = finer and name == "TRITON"
        if name == "TRITON" and d.quant.storage is Storage.MXFP4:
            name = "TRITON_MXFP4"
        elif name == "TRITON" and d.quant.storage is Storage.INTEGERS and d.release <= 26:
            name = "TRITON_WNA16"
        elif name == "FLASHINFER_CUTEDSL" and d.gpu.chip is Chip.SM90:
            name = "FLASHINFER_CUTEDSL_SM90"
        return Built(
            BY_BACKEND[name],
            self.created,
            self.allocated,
            unit // gcd(unit, d.shard, d.hidden) if finer else 1,
            shards_by_group(d) or keeps_whole_blocks(d),
            slow,
            misplaces_zero_points(d),
            falls_back(d),
        )

    def gib(self, hidden: int, intermediate: int) -> float:
        return experts_gib(self.d, hidden, intermediate)

    @property
    def padding_gib(self) -> tuple[float, ...]:
        """The padding of each shard."""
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
    if d.quant.storage in (Storage.MXFP6, Storage.MXFP8) and d.shard % MXFP4_GROUP:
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
    return (
        d.model.family.loader is ModelLoader.WHOLE_GROUPS
        and d.quant.method in (Method.NATIVE, Method.QUARK)
        and d.quant.storage is Storage.MXFP4
        and d.model.intermediate % MXFP4_GROUP == 0
    )


def _live(d: Deployment) -> tuple[int, ...]:
    if d.aligned:
        return ()  # the plan says
    if keeps_whole_blocks(d):
        return live_widths(d, Sharding.BLOCKWISE, FP8_BLOCK)
    return live_widths(d, Sharding.BLOCKWISE if shards_by_group(d) else Sharding.EVEN)


def to_plan(d: Deployment) -> Layer:
    """The deployment's experts, as the planner takes them."""
    model, encoding, at_load = d.model, d.quant.encoding, d.quant.method is Method.AT_LOAD
    return Layer(
        FLOAT if at_load else encoding,
        Sizes(model.hidden, model.intermediate),
        d.layout.shards,
        model.gated,
        model.family.bias,
        d.gpu.chip is Chip.GFX950,
        encoding.kind if at_load else None,
        OWN_LOADER
        if model.family.loader is not ModelLoader.COMMON
        else load_obstacle(d.serve.other_flags),
    )


def live_widths(
    d: Deployment, sharding: Sharding, group: int = GROUPS[Storage.MXFP4]
) -> tuple[int, ...]:
    size, ranks = d.model.intermediate, d.layout.shards
    return tuple(len(shard(size, ranks, rank, sharding, group)) for rank in range(ranks))
