"""The planner: which of the experts' columns each rank holds, and how wide it is.

`plan`, at the end of this file, takes these steps:

1. If stock vLLM runs the layer right, leave it alone. With `fast`, look for a quicker kernel.
2. If equal shards only cut FP4 groups, and vLLM's own padding has room for whole ones, move the
   columns within that padding. This is `split-quant-group`.
3. Otherwise give each rank whole groups, and pad them with zeros to the smallest width that vLLM
   builds and the kernel takes. This is `align-shards`.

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
    groups = round_up(logical, group) // group
    wider_shards = groups % ranks
    return (rank - layer * wider_shards) % ranks


def dense_width(logical: int, ranks: int, block: int = DENSE_TILE) -> int:
    """A rank's width of a dense MLP or a shared expert. Every rank gets whole blocks, and the last
    get the zeros."""
    return round_up(logical, block * ranks) // ranks


def vocab_multiple(ranks: int, tile: int = VOCAB_TILE) -> int:
    """What the vocabulary is padded to a multiple of, so that each rank's rows are as aligned as
    they are on one."""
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
    """In words, if equal shards cut a quantisation group. Otherwise empty."""
    logical, ranks, group = layer.sizes.intermediate, layer.ranks, layer.encoding.unit
    if ranks == 1 or stock.whole_groups or logical % (ranks * group // stock.finer) == 0:
        return ""
    return (
        f"the experts' {logical} columns over {ranks} ranks are {logical // ranks} each, which is "
        f"no whole number of quantisation groups of {group}"
    )


def _has_room(layer: Layer, stock: Built) -> bool:
    """Whether the columns that vLLM allocates could hold each rank's whole groups."""
    logical, room = layer.sizes.intermediate, stock.created.intermediate
    return fits_whole_groups(logical, layer.ranks, layer.encoding.unit, room)


def lone_zero_points(encoding: Encoding, built: Built) -> bool:
    """Whether vLLM fails to convert them for Humming: those of a rank with one group."""
    one_group = built.created.intermediate * built.finer == encoding.unit
    converts_them = built.kernel.name == "HUMMING" and (built.fallback or built.finer > 1)
    return encoding.zeros and one_group and converts_them


def _other_fault(layer: Layer, stock: Built, opted_in: bool) -> str:
    """What else is wrong with these sizes, in words. `opted_in` counts an uncertain tile too."""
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
        fix_id = SPLIT_QUANT_GROUP if _has_room(layer, stock) and not other else ALIGN_SHARDS
        return StockFault(fix_id, cut, SPLIT_QUANT_GROUP)
    if not (cut or other):
        return None
    tile = None if cut else missed_tile(layer, stock)
    return StockFault(ALIGN_SHARDS, cut or other, tile.finding if tile else ALIGN_SHARDS)


def _why_unfit(layer: Layer, built: Built | None) -> str:
    """Why a plan may not use the sizes at which vLLM built this. Empty if it may."""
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


def _widths_to_try(layer: Layer, columns: range, settings: Settings) -> Iterator[int]:
    """For a rank with these columns, the narrowest first."""
    encoding, group = layer.encoding, layer.encoding.unit
    # Without that fix, Marlin would misread the scales of a rank of one integer group.
    misreads_one_group = encoding.packing != "plain" and "int4-w13-scales" in settings.disabled
    for tile in (TILE, 2 * TILE):
        width = padded_width(columns, group, tile)
        yield 2 * width if misreads_one_group and width == group else width
    if encoding.zeros and width == group:  # see `lone_zero_points`
        yield 2 * width


def _sizes_to_try(layer: Layer, settings: Settings) -> Iterator[Sizes]:
    """For the fullest rank: with the checkpoint's own hidden size, and then with a padded one."""
    given, fullest = layer.sizes.hidden, _columns(layer)[0]
    padded = round_up(given, HIDDEN_TILE)
    for hidden in (given, padded) if given % layer.encoding.unit == 0 else (padded,):
        for width in _widths_to_try(layer, fullest, settings):
            yield Sizes(hidden, width)


def _rank_widths(
    layer: Layer, build: Build, settings: Settings, widest: Sizes, kernel: Kernel
) -> tuple[int, ...]:
    """A rank with fewer columns than the fullest is narrower, if the same kernel takes that."""
    if not kernel.own_widths or settings.widths is Widths.EQUAL:
        return (widest.intermediate,) * layer.ranks

    def narrowest(columns: range) -> int:
        for width in _widths_to_try(layer, columns, settings):
            built = build(Sizes(widest.hidden, width)) if width < widest.intermediate else None
            if built and built.kernel == kernel and not _why_unfit(layer, built):
                return width
        return widest.intermediate

    return tuple(map(narrowest, _columns(layer)))


def _aligned(layer: Layer, build: Build, settings: Settings, reason: str) -> Plan | Refusal:
    """The plan with the smallest sizes that vLLM builds and the kernel takes."""
    obstacle = NO_SIZE
    for sizes in _sizes_to_try(layer, settings):
        built = build(sizes)
        why_unfit = _why_unfit(layer, built)
        if built and not why_unfit:
            if layer.obstacle:
                return Refusal(ALIGN_SHARDS, reason, layer.obstacle)
            widths = _rank_widths(layer, build, settings, sizes, built.kernel)
            return Plan(ALIGN_SHARDS, reason, sizes.hidden, _columns(layer), widths)
        if why_unfit != NO_SIZE:  # Any other cause tells the operator more.
            obstacle = why_unfit
    return Refusal(ALIGN_SHARDS, reason, obstacle)


def _within_stock_padding(layer: Layer, stock: Built, reason: str) -> Plan | Refusal:
    """The plan of `split-quant-group`: whole groups, in tensors of stock vLLM's own sizes."""
    if layer.obstacle:
        return Refusal(SPLIT_QUANT_GROUP, reason, layer.obstacle)
    widths = (stock.created.intermediate,) * layer.ranks
    return Plan(SPLIT_QUANT_GROUP, reason, layer.sizes.hidden, _columns(layer), widths)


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
    """The plan of `fast`, for a layer that runs right on a slow kernel."""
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
    logical, ranks = layer.sizes.intermediate, layer.ranks
    may_align = ALIGN_SHARDS not in settings.disabled
    may_split = SPLIT_QUANT_GROUP not in settings.disabled
    opted_in = settings.align is Align.FAST and not layer.obstacle
    build = cache(build)

    def aligned(reason: str) -> Plan | Refusal | None:
        return _aligned(layer, build, settings, reason) if may_align else None

    if logical % ranks:
        return aligned(f"the experts' {logical} columns do not divide among {ranks} ranks")
    if stock is None:
        return aligned(f"stock vLLM refuses {logical // ranks} of the experts' columns on a rank")

    cut, other = _cuts_groups(layer, stock), _other_fault(layer, stock, opted_in)
    if cut and layer.encoding.values == "fp4":
        has_room = _has_room(layer, stock)
        if has_room and not (other and may_align):
            return _within_stock_padding(layer, stock, cut) if may_split else None
        if not has_room and may_split and not may_align:
            room = stock.created.intermediate
            why = f"the {room} columns that vLLM allocates have no room for whole groups"
            return Refusal(SPLIT_QUANT_GROUP, cut, why)
    if cut or other:
        return aligned(cut or other)

    if stock.slow and opted_in and may_align:
        faster = _faster(layer, stock, build, halved, settings, saved)
        return faster and faster._replace(for_speed=True)
    return None
