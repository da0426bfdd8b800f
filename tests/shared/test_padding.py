import doctest
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moepad.shared.aiter_pad import (
    LayerKind,
    Scheme,
    Scope,
    choose_intermediate_pad,
    declared_hidden_pad,
    declared_intermediate_pad,
    hidden_live_rows,
    may_leave_undeclared,
)
from moepad.shared.padding import (
    Extent,
    LayoutError,
    Padding,
    Sharding,
    emitted_width,
    fits_whole_groups,
    round_up,
    shard,
    splits_group,
)

groups, ranks, counts = st.sampled_from([16, 32]), st.integers(1, 32), st.integers(1, 200)
kinds = st.builds(LayerKind, st.sampled_from(Scheme), st.booleans(), st.booleans())
extents = st.builds(
    lambda live, pad: Extent(live, live, live + pad), st.integers(1, 4096), st.integers(0, 512)
)


@given(counts, groups, ranks, st.sampled_from(Sharding))
def test_shards_hold_every_column_once_and_in_order(count, group, ranks, sharding):
    logical = count * group * (ranks if sharding is Sharding.EVEN else 1)
    shards = [shard(logical, ranks, rank, sharding, group) for rank in range(ranks)]
    assert [0, *(s.stop for s in shards)] == [*(s.start for s in shards), logical]
    assert all(s.start % group == 0 and len(s) % group == 0 for s in shards)
    assert len(shards[0]) == max(map(len, shards))


@given(counts, groups, ranks)
def test_balanced_shards_differ_by_at_most_a_group(count, group, ranks):
    sizes = [len(shard(count * group, ranks, r, Sharding.BALANCED, group)) for r in range(ranks)]
    assert max(sizes) - min(sizes) <= group
    assert fits_whole_groups(count * group, ranks, group, max(sizes)) == (min(sizes) > 0)
    assert not fits_whole_groups(count * group, ranks, group, max(sizes) - 1)


@given(st.integers(1, 600), groups, st.integers(2, 32))
def test_a_group_is_split_exactly_when_some_shard_starts_inside_one(each, group, ranks):
    starts = [shard(each * ranks, ranks, rank).start for rank in range(ranks)]
    assert splits_group(each * ranks, ranks, group) == any(start % group for start in starts)


@pytest.mark.parametrize(
    ("tp", "allocated", "first", "last"),
    [(1, 3072, 2880, 2880), (2, 1536, 1440, 1440), (4, 768, 736, 672), (8, 512, 384, 192)],
)
def test_gpt_oss(tp, allocated, first, last):
    sizes = {"hidden_allocated": 3072, "intermediate_allocated": allocated, "ranks": tp}
    ends = [
        Padding.of(2880, 2880, rank=r, sharding=Sharding.BLOCKWISE, **sizes) for r in (0, tp - 1)
    ]
    assert [end.intermediate.live for end in ends] == [first, last]
    assert (ends[0].hidden_pad, ends[1].intermediate_pad) == (192, allocated - last)
    assert declared_hidden_pad(ends[0].hidden) == 128
    assert emitted_width(ends[0].hidden, unpadded_output=True) == 2880
    assert emitted_width(ends[0].hidden, unpadded_output=False) == 3072


def test_the_doubled_pad_hides_live_rows():
    stock = declared_intermediate_pad(192, doubled=True)
    assert (stock, hidden_live_rows(stock, Extent(2880, 2880, 3072))) == (384, 192)


@given(kinds, extents, st.sampled_from(Scope), st.booleans())
def test_the_chosen_pad(kind, extent, scope, doubled):
    stock = declared_intermediate_pad(extent.pad, doubled=doubled, situ=kind.situ)
    decision = choose_intermediate_pad(kind, extent, stock, scope, doubled=doubled)
    assert decision.reason
    if kind.situ or kind.scheme is Scheme.OTHER:
        assert decision.pad == stock
        assert not may_leave_undeclared(kind)[0]
    elif scope is Scope.ALL or kind == LayerKind(Scheme.W4A16):
        assert decision.pad == 0
    else:
        step = 128 if doubled else 64
        assert decision.pad == round_up(decision.pad, step) <= stock
        assert hidden_live_rows(decision.pad, extent) == 0
        assert decision.pad + step > extent.pad


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: shard(2880, 7, 0), "7 equal shards"),
        (lambda: shard(2880, 2, 2), "no rank 2"),
        (lambda: shard(0, 2, 0), "positive"),
        (lambda: shard(100, 2, 0, Sharding.BLOCKWISE), "groups of 32"),
        (lambda: Extent(2880, 736, 720), "do not fit"),
    ],
)
def test_impossible_sizes_name_their_cause(call, cause):
    with pytest.raises(LayoutError, match=cause):
        call()


def test_the_example_in_the_docs():
    page = Path(__file__).parents[2] / "docs/developing.md"
    result = doctest.testfile(str(page), module_relative=False)
    assert result.attempted > 0 == result.failed
