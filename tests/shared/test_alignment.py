from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from moepad.shared.alignment import aligned_width, deal, seat_of
from moepad.shared.padding import Sharding, shard

sizes, ranks, groups = (
    st.integers(1, 9000),
    st.integers(1, 64),
    st.sampled_from([1, 8, 16, 32, 128]),
)


@given(sizes, ranks, groups)
def test_every_column_is_dealt_once_in_whole_groups_and_fits(logical, ranks, group):
    shares, width = (
        [deal(logical, ranks, r, group) for r in range(ranks)],
        aligned_width(logical, ranks, group),
    )
    assert (shares[0].start, shares[-1].stop) == (0, logical)
    assert all(a.stop == b.start for a, b in pairwise(shares))
    assert all(share.start % group == 0 for share in shares if share)
    assert width % group == width % 64 == 0
    assert 0 <= width - max(map(len, shares)) < max(group, 64)


@given(st.integers(0, 40), ranks, st.integers(50, 96))
def test_no_gpu_holds_more_than_2_percent_above_its_even_share(more, ranks, layers):
    logical = (ranks + more) * 128
    seats = [
        [seat_of(r, layer, logical, ranks, 128) for r in range(ranks)] for layer in range(layers)
    ]
    assert all(sorted(each) == list(range(ranks)) for each in seats)
    held = [
        sum(aligned_width(logical, ranks, 128, seat=s) for s in own)
        for own in zip(*seats, strict=True)
    ]
    assert sum(held) == logical * layers
    assert max(held) - min(held) <= 128
    assert max(held) <= 1.02 * logical * layers / ranks


@given(st.integers(1, 200), ranks, st.sampled_from([16, 32]))
def test_the_columns_are_those_of_split_quant_group(count, ranks, group):
    for rank in range(ranks):
        assert deal(count * group, ranks, rank, group) == shard(
            count * group, ranks, rank, Sharding.BALANCED, group
        )
