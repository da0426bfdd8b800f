from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moepad.shared import formats, plan, tilings
from moepad.shared.formats import Encoding
from moepad.shared.kernels import BY_BACKEND, KERNELS, Kernel
from moepad.shared.padding import Sharding, round_up, shard
from moepad.shared.plan import ALIGN_SHARDS, SPLIT_QUANT_GROUP, Built, Layer, Refusal, Sizes
from moepad.shared.settings import Align, Settings, Widths

INT4 = Encoding("int", 128, packing="gptq")
ENCODINGS = (formats.FLOAT, formats.FP8_BLOCK, formats.MXFP4, formats.NVFP4, formats.MXFP8, INT4)
MARLIN = BY_BACKEND["MARLIN"]


def planned(layer, kernel, settings=Settings(), pad=1, **stock):  # noqa: B008
    """On a vLLM that builds every size, and rounds a rank's width up to `pad`."""

    def build(sizes):
        sizes = Sizes(sizes.hidden, round_up(sizes.intermediate, pad))
        return Built(kernel, sizes, sizes)

    hidden, size = layer.sizes
    as_stock = build(Sizes(hidden, -(-size // layer.ranks)))._replace(**stock)
    return plan.plan(layer, as_stock, build, settings), as_stock, build


@given(
    st.sampled_from(ENCODINGS),
    st.sampled_from(KERNELS),
    st.integers(1, 24),
    st.integers(1, 200),
    st.integers(1, 24),
    st.sampled_from([1, 64, 256]),
)
def test_every_column_is_held_once_in_whole_groups_at_a_width_that_fits(
    encoding, kernel, hidden, groups, ranks, pad
):
    unit = encoding.unit
    layer = Layer(encoding, Sizes(hidden * max(unit, 32), groups * unit), ranks)
    found, stock, build = planned(layer, kernel, pad=pad)
    if found is None:
        tile = plan.missed_tile(layer, stock)
        assert groups % ranks == 0 and not (tile and tile.certain)
        return
    assert (found.columns[0].start, found.columns[-1].stop) == (0, groups * unit)
    assert all(a.stop == b.start for a, b in pairwise(found.columns))
    assert kernel.own_widths or not found.own_widths
    for columns, width in zip(found.columns, found.widths, strict=True):
        assert columns.start % unit == 0 and len(columns) <= width
        assert not plan.missed_tile(layer, build(Sizes(found.hidden, width)))


def test_fp4_keeps_vllms_allocation_where_that_has_room():
    layer = Layer(formats.MXFP4, Sizes(512, 2304), 16)
    found = planned(layer, MARLIN, pad=256)[0]
    assert (found.fix_id, set(found.widths)) == (SPLIT_QUANT_GROUP, {256})
    assert found.columns == tuple(shard(2304, 16, rank, Sharding.BALANCED) for rank in range(16))
    assert planned(layer, MARLIN)[0].fix_id == ALIGN_SHARDS
    refusal = planned(layer, MARLIN, Settings(disabled=frozenset({ALIGN_SHARDS})))[0]
    assert isinstance(refusal, Refusal) and refusal.fix_id == SPLIT_QUANT_GROUP


@pytest.mark.parametrize(
    ("widths", "expected"), [(Widths.AUTO, (256, 128)), (Widths.EQUAL, (256, 256))]
)
def test_ranks_are_only_as_wide_as_their_shard_unless_told_otherwise(widths, expected):
    layer = Layer(INT4, Sizes(512, 384), 2)
    assert planned(layer, MARLIN, Settings(widths=widths))[0].widths == expected


def test_what_stock_runs_is_padded_only_on_request_and_never_refused():
    layer, fast = Layer(INT4, Sizes(512, 384), 2), Settings(align=Align.FAST)
    slow = {"finer": 2, "slow": True}
    assert planned(layer, MARLIN, **slow)[0] is None
    assert planned(layer, MARLIN, fast, **slow)[0].for_speed
    assert planned(layer._replace(obstacle=plan.OWN_LOADER), MARLIN, fast, **slow)[0] is None


def test_an_unknown_kernel_is_left_alone_but_never_taken_to_fit():
    unknown = Kernel("NewExperts", known=False)
    assert planned(Layer(formats.FLOAT, Sizes(512, 512), 2), unknown)[0] is None
    assert "NewExperts" in planned(Layer(formats.FLOAT, Sizes(512, 512), 3), unknown)[0].obstacle


@given(st.integers(0, 40), st.integers(1, 64), st.integers(50, 96))
def test_no_gpu_holds_more_than_2_percent_above_its_even_share(more, ranks, layers):
    logical = (ranks + more) * 128
    shards = [
        [plan.shard_in_layer(rank, layer, logical, ranks, 128) for rank in range(ranks)]
        for layer in range(layers)
    ]
    assert all(sorted(each) == list(range(ranks)) for each in shards)
    widths = [len(plan.columns_of(logical, ranks, number, 128)) for number in range(ranks)]
    held = [sum(widths[number] for number in own) for own in zip(*shards, strict=True)]
    assert sum(held) == logical * layers
    assert max(held) - min(held) <= 128
    assert max(held) <= 1.02 * logical * layers / ranks


@given(st.integers(1, 40), st.integers(2, 16))
def test_halved_groups_hold_every_column_once_on_narrower_ranks(groups, ranks):
    layer, fast = Layer(INT4, Sizes(512, groups * 128), ranks), Settings(align=Align.FAST)
    whole, stock, build = planned(layer, MARLIN, fast, finer=4, slow=True)
    found = plan.plan(layer, stock, build, fast, halved=build)
    if found is None or found.finer == 1:
        assert found == whole
        return
    assert [c.start for c in found.columns] + [groups * 128] == [0] + [
        c.stop for c in found.columns
    ]
    assert all(c.start % 64 == 0 and len(c) <= w for c, w in zip(*found[3:5], strict=True))
    assert found.for_speed and (whole is None or found.widths[0] < whole.widths[0])


@pytest.mark.parametrize(
    ("size", "finer", "block", "width"), [(1536, 2, 64, None), (768, 4, 0, 128)]
)
def test_fp8_on_triton_is_padded_only_from_blocks_of_32(size, finer, block, width):
    layer, fast = Layer(formats.FP8_BLOCK, Sizes(512, size), 8), Settings(align=Align.FAST)
    found, stock, _ = planned(layer, BY_BACKEND["TRITON"], fast, finer=finer, slow=True)
    assert (found and found.widths[0], plan.tuned_block(layer, stock, fast)) == (width, block)


@given(
    st.sampled_from(tilings.BLOCKS), st.integers(1, 1024), st.integers(1, 32), st.integers(1, 2**17)
)
def test_both_gemms_have_the_same_rows_and_fit_hoppers_shared_memory(block, experts, blocks, rows):
    pair = tilings.tilings(block, experts, blocks * block, rows)
    assert pair or (block == 128 and rows > 24 * experts)
    for each in pair or ():
        assert each.rows == pair[0].rows
        assert (each.rows + each.columns) * block * each.stages < 200_000


def test_no_rank_is_left_with_one_awq_group_on_hummings_fallback():
    def build(sizes):
        return Built(BY_BACKEND["HUMMING"], sizes, sizes, fallback=True)

    layer = Layer(Encoding("int", 128, zeros=True, packing="awq"), Sizes(512, 1408), 8)
    assert set(plan.plan(layer, None, build, Settings()).widths) == {256}
    one_group = layer._replace(sizes=Sizes(512, 1024))
    assert set(plan.plan(one_group, build(Sizes(512, 128)), build, Settings()).widths) == {256}
