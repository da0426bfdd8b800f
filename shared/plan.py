"""The planner: which of the experts' columns each rank holds, and how wide it is.

It is pure, and the only place that chooses a width. vLLM picks a kernel from the sizes, so the
planner asks its caller what each size would get: the plugin looks, and `moepad check` predicts.
"""

from collections.abc import Callable, Iterator
from functools import cache
from math import lcm
from typing import NamedTuple

from moepad.shared.formats import FP8_BLOCK, Encoding, Kind
from moepad.shared.kernels import Kernel, Shape, Tile
from moepad.shared.padding import NVFP4_GROUP, Sharding, fits_whole_groups, round_up, shard
from moepad.shared.settings import ALIGN, Align, Settings, Widths
from moepad.shared.tilings import BLOCKS

SPLIT_QUANT_GROUP, ALIGN_SHARDS = "split-quant-group", "align-shards"
PAD_DENSE, PAD_VOCAB, REPLICATE_VISION = "pad-dense", "pad-vocab", "replicate-vision"
PAD_HEADS, PAD_MAMBA_HEADS = "pad-heads", "pad-mamba-heads"
WHOLE_MODEL = (PAD_DENSE, PAD_VOCAB, PAD_HEADS, PAD_MAMBA_HEADS, REPLICATE_VISION)
"""The fixes for the layers around the routed experts."""
DENSE_TILE = 128
"""Every format's groups divide it, and every kernel for linear layers takes it."""
VOCAB_TILE = 64
"""What vLLM pads a vocabulary to, whatever the TP size."""
TILE, HIDDEN_TILE = 64, 128
"""Every known kernel takes the first or twice it as a width, and the second as a hidden size."""
MOST_GROWTH = 1.6
"""Up to how many times the columns the faster kernel still wins. docs/speed.md has the reason."""
NO_SIZE = "vLLM builds the layer at no padded size"
OWN_LOADER = "the model slices its experts itself"
_NVFP4_AT_LOAD = Tile("nvfp4-at-load", ("nvfp4",), NVFP4_GROUP)


class Sizes(NamedTuple):
    hidden: int
    intermediate: int


class Layer(NamedTuple):
    """The experts of a checkpoint, and the ranks that each of them is cut over."""

    encoding: Encoding
    sizes: Sizes
    ranks: int
    gated: bool = True
    bias: bool = False
    gfx950: bool = False
    quantised_to: Kind | None = None
    """At load, by each rank."""
    obstacle: str = ""
    """Why its columns cannot be moved, if so."""


class Built(NamedTuple):
    """What vLLM makes of a layer on one rank."""

    kernel: Kernel
    created: Sizes
    """What the loader writes into."""
    allocated: Sizes
    """What the kernel sees."""
    finer: int = 1
    """Over how many smaller groups vLLM repeats each scale, so that they fit the shard."""
    whole_groups: bool = False
    """Whether vLLM's loader keeps weights and scales together at any size."""
    slow: bool = False
    """Whether it fell back to Triton only because of the size."""
    misplaces_zero_points: bool = False
    fallback: bool = False
    """Whether GPTQ or AWQ went to vLLM's method for sizes that Marlin cannot take."""


Build = Callable[[Sizes], Built | None]
"""What vLLM makes of the layer at a hidden size and a rank's width. None if it refuses them."""


class Plan(NamedTuple):
    fix_id: str
    reason: str
    hidden: int
    columns: tuple[range, ...]
    """The checkpoint's columns in each shard, the fuller ones first."""
    widths: tuple[int, ...]
    """What each shard is padded to."""
    for_speed: bool = False
    finer: int = 1
    """Over how many smaller groups each scale is repeated, so that the shards are more even."""

    @property
    def own_widths(self) -> bool:
        return len(set(self.widths)) > 1

    def has_shapes_of(self, stock: Built) -> bool:
        """Whether every rank's tensors are as large as stock vLLM's, as loaded or as converted."""
        sizes = {Sizes(self.hidden, width) for width in self.widths}
        return sizes in ({stock.created}, {stock.allocated}) or self.fix_id == SPLIT_QUANT_GROUP

    def with_equal_widths(self) -> "Plan":
        return self._replace(widths=self.widths[:1] * len(self.widths))


class Refusal(NamedTuple):
    fix_id: str
    reason: str
    obstacle: str


class StockFault(NamedTuple):
    fix_id: str
    reason: str
    finding: str
    """What `moepad check` calls it."""


def columns_of(logical: int, ranks: int, rank: int, group: int) -> range:
    """The checkpoint's columns that `rank` holds: whole groups, as evenly as they go.

    The last group may be partial, and with more ranks than groups the last ranks hold nothing.
    """
    whole = shard(round_up(logical, group), ranks, rank, Sharding.BALANCED, group)
    return range(min(whole.start, logical), min(whole.stop, logical))


def padded_width(columns: range, group: int, tile: int = TILE) -> int:
    """One tile even for no columns."""
    return round_up(len(columns) or 1, lcm(group, tile))


def shard_in_layer(rank: int, layer: int, logical: int, ranks: int, group: int) -> int:
    """The shard that `rank` takes in the `layer`th layer whose ranks differ in width.

    The wider shards move on from layer to layer, so that every GPU holds the same in all.
    """
    return (rank - layer * (-(-logical // group) % ranks)) % ranks


def dense_width(logical: int, ranks: int, block: int = DENSE_TILE) -> int:
    """Of a dense MLP or a shared expert: whole blocks for every rank, and the zeros on the last."""
    return round_up(logical, block * ranks) // ranks


def vocab_multiple(ranks: int, tile: int = VOCAB_TILE) -> int:
    """So that each rank's rows are as aligned as they are on one."""
    return tile * ranks


def working_ranks(logical: int, multiple: int) -> list[int]:
    """The numbers of equal shards, up to 64, that are each a multiple of `multiple`."""
    return [ranks for ranks in range(1, 65) if logical % (ranks * multiple) == 0]


def refined_blocks_overrun(hidden: int, logical: int, ranks: int, fine: int, times: int) -> bool:
    """Whether scales, each repeated `times` over blocks of `fine`, outnumber a rank's."""
    block = fine * times
    scales = round_up(logical, block) // fine // ranks
    return times > 1 and (hidden % block != 0 or scales != logical // ranks // fine)


def missed_tile(layer: Layer, built: Built) -> Tile | None:
    if layer.quantised_to == "nvfp4" and built.created.intermediate % NVFP4_GROUP:
        return _NVFP4_AT_LOAD
    kind = layer.quantised_to or layer.encoding.kind
    block = (layer.encoding.group or 2 * TILE) // built.finer
    return built.kernel.missed_tile(Shape(kind, *built.allocated, layer.gated, layer.gfx950, block))


def _cuts_groups(layer: Layer, stock: Built) -> str:
    logical, ranks, group = layer.sizes.intermediate, layer.ranks, layer.encoding.unit
    if ranks == 1 or stock.whole_groups or logical % (ranks * group // stock.finer) == 0:
        return ""
    return (
        f"the experts' {logical} columns over {ranks} ranks are {logical // ranks} each, which is "
        f"no whole number of quantisation groups of {group}"
    )


def lone_zero_points(encoding: Encoding, built: Built) -> bool:
    """Whether vLLM fails to convert them for Humming: those of a rank with one group."""
    lone = (
        built.fallback or built.finer > 1
    ) and built.created.intermediate * built.finer == encoding.unit
    return lone and encoding.zeros and built.kernel.name == "HUMMING"


def _other_fault(layer: Layer, stock: Built, opted_in: bool) -> str:
    group, times = layer.encoding.unit, stock.finer
    if refined_blocks_overrun(*layer.sizes, layer.ranks, group // times, times):
        return "vLLM cannot cut blocks or groups finer when the last one is partial"
    if (tile := missed_tile(layer, stock)) and (tile.certain or opted_in):
        return (
            f"the {stock.kernel.name} kernel cannot take a hidden size of {stock.allocated.hidden} "
            f"with {stock.allocated.intermediate} columns on a rank"
        )
    if lone_zero_points(layer.encoding, stock):
        return "vLLM cannot hand Humming the zero points of a rank with one group"
    if stock.misplaces_zero_points:
        return "vLLM would cut the zero points by the TP rank alone, and the weights by DP too"
    return ""


def stock_fault(layer: Layer, stock: Built, opted_in: bool = False) -> StockFault | None:
    """What is wrong with the layer as stock vLLM builds it, whichever fixes are on."""
    cut, other = _cuts_groups(layer, stock), _other_fault(layer, stock, opted_in)
    if cut and layer.encoding.values == "fp4":
        sizes = (layer.sizes.intermediate, layer.ranks, layer.encoding.unit)
        has_room = fits_whole_groups(*sizes, stock.created.intermediate) and not other
        return StockFault(SPLIT_QUANT_GROUP if has_room else ALIGN_SHARDS, cut, SPLIT_QUANT_GROUP)
    if not (cut or other):
        return None
    tile = None if cut else missed_tile(layer, stock)
    return StockFault(ALIGN_SHARDS, cut or other, tile.finding if tile else ALIGN_SHARDS)


def _why_unfit(layer: Layer, built: Built | None) -> str:
    if built is None or missed_tile(layer, built) or lone_zero_points(layer.encoding, built):
        return NO_SIZE
    if not built.kernel.known:
        return f"the sizes that the {built.kernel.name} kernel takes are unknown"
    if layer.bias and (layer.quantised_to or layer.encoding.kind) in built.kernel.drops_bias:
        return f"the {built.kernel.name} kernel would leave out the experts' biases"
    return ""


def _columns(layer: Layer) -> tuple[range, ...]:
    logical, ranks, group = layer.sizes.intermediate, layer.ranks, layer.encoding.unit
    return tuple(columns_of(logical, ranks, rank, group) for rank in range(ranks))


def _aligned(layer: Layer, build: Build, settings: Settings, reason: str) -> Plan | Refusal:
    """At the smallest sizes that vLLM builds and the kernel takes."""
    encoding, given, group = layer.encoding, layer.sizes.hidden, layer.encoding.unit
    columns = _columns(layer)
    # Without that fix, Marlin would misread the scales of a rank of one integer group.
    misread = encoding.packing != "plain" and "int4-w13-scales" in settings.disabled

    def widths(own: range) -> Iterator[int]:
        for tile in (TILE, 2 * TILE):
            width = padded_width(own, group, tile)
            yield 2 * width if misread and width == group else width
        if encoding.zeros and width == group:
            yield 2 * width

    def narrowest(own: range, widest: Sizes, kernel: Kernel) -> int:
        for width in widths(own):
            built = build(Sizes(widest.hidden, width)) if width < widest.intermediate else None
            if built and built.kernel == kernel and not _why_unfit(layer, built):
                return width
        return widest.intermediate

    obstacle = NO_SIZE
    hiddens = ((given,) if given % group == 0 else ()) + (round_up(given, HIDDEN_TILE),)
    for sizes in (Sizes(hidden, width) for hidden in hiddens for width in widths(columns[0])):
        built = build(sizes)
        if (why := _why_unfit(layer, built)) or built is None:
            obstacle = obstacle if why == NO_SIZE else why
        elif layer.obstacle:
            return Refusal(ALIGN_SHARDS, reason, layer.obstacle)
        else:
            own = built.kernel.own_widths and settings.widths is not Widths.EQUAL
            each = (narrowest(c, sizes, built.kernel) if own else sizes[1] for c in columns)
            return Plan(ALIGN_SHARDS, reason, sizes.hidden, columns, tuple(each))
    return Refusal(ALIGN_SHARDS, reason, obstacle)


def _in_halves(layer: Layer, build: Build, settings: Settings, whole: Plan) -> Plan | None:
    """Marlin takes groups of 64 too, so a group of 128 can lie on two ranks, with its scale."""
    encoding = layer.encoding
    if encoding.packing == "plain" or encoding.group != 2 * TILE:
        return None
    if any(size % encoding.group for size in layer.sizes):
        return None
    found = _aligned(layer._replace(encoding=encoding.finer(2)), build, settings, whole.reason)
    if isinstance(found, Refusal) or found.widths[0] >= whole.widths[0]:
        return None
    built = build(Sizes(found.hidden, found.widths[0]))
    return found._replace(finer=2) if built and built.kernel.name == "MARLIN" else None


def _faster(
    layer: Layer, stock: Built, build: Build, halved: Build | None, settings: Settings, saved: bool
) -> Plan | None:
    """For a layer that stock vLLM runs right, but on a slow kernel. docs/speed.md has the times."""
    room = stock.created.intermediate
    reason = f"{ALIGN}=fast, and {room} columns on a rank would run on a slower kernel"
    whole = _aligned(layer, build, settings, reason)
    if isinstance(whole, Refusal):
        return None
    built = build(Sizes(whole.hidden, whole.widths[0]))
    if not built or built.slow:
        return None
    # Halved FP8 blocks cost Triton less than padding would, once it has tiles for them.
    if (layer.encoding.kind, stock.finer, built.kernel) == ("fp8-block", 2, stock.kernel):
        return whole if saved else None
    found = (halved and _in_halves(layer, cache(halved), settings, whole)) or whole
    return found if found.widths[0] <= room * MOST_GROWTH else None


def tuned_block(layer: Layer, built: Built, settings: Settings) -> int:
    """The size of the blocks for which Triton gets other tiles on Hopper, or 0 if it gets none."""
    encoding, cut = layer.encoding, layer.sizes.intermediate % (layer.ranks * 2 * TILE)
    wanted = settings.align is Align.FAST and ALIGN_SHARDS not in settings.disabled
    tuned = encoding == FP8_BLOCK and layer.gated and built.kernel.name == "TRITON"
    block = encoding.unit // built.finer
    return block if wanted and tuned and cut and layer.ranks > 1 and block in BLOCKS else 0


def plan(
    layer: Layer,
    stock: Built | None,
    build: Build,
    settings: Settings,
    halved: Build | None = None,
    saved: bool = False,
) -> Plan | Refusal | None:
    """None leaves the layer as stock vLLM builds it: as `stock`, or not at all if that is None.

    `halved` is `build` for the same weights in groups of half the size. `saved` says that the
    layer is loaded from shards which were saved padded.
    """
    logical, ranks, group = layer.sizes.intermediate, layer.ranks, layer.encoding.unit
    aligns, splits = (fix not in settings.disabled for fix in (ALIGN_SHARDS, SPLIT_QUANT_GROUP))
    opted_in = settings.align is Align.FAST and not layer.obstacle
    build = cache(build)

    if logical % ranks:
        reason = f"the experts' {logical} columns do not divide among {ranks} ranks"
    elif stock is None:
        reason = f"stock vLLM refuses {logical // ranks} of the experts' columns on a rank"
    else:
        cut, other = _cuts_groups(layer, stock), _other_fault(layer, stock, opted_in)
        room = stock.created.intermediate
        reason = cut or other
        if cut and layer.encoding.values == "fp4":
            if not fits_whole_groups(logical, ranks, group, room):
                if splits and not aligns:
                    why = f"the {room} columns that vLLM allocates have no room for whole groups"
                    return Refusal(SPLIT_QUANT_GROUP, cut, why)
            elif not (other and aligns):  # vLLM's own padding has room for whole groups
                if not splits:
                    return None
                if layer.obstacle:
                    return Refusal(SPLIT_QUANT_GROUP, cut, layer.obstacle)
                widths = (room,) * ranks
                return Plan(SPLIT_QUANT_GROUP, cut, layer.sizes.hidden, _columns(layer), widths)
        if not reason and stock.slow and opted_in and aligns:
            found = _faster(layer, stock, build, halved, settings, saved)
            return found and found._replace(for_speed=True)
    return _aligned(layer, build, settings, reason) if reason and aligns else None
