from hypothesis import given
from hypothesis import strategies as st

from moepad.shared.head_plan import Heads, Mixer, plan_heads, why_unfit
from moepad.shared.linear_formats import UNQUANTISED, LinearFormat

FORMATS = (UNQUANTISED, LinearFormat(4, 128, 8), LinearFormat(8, 128, 128))


@st.composite
def heads(draw):
    mixer = draw(st.sampled_from([Mixer.ATTENTION, Mixer.MLA, Mixer.MAMBA]))
    groups, size = draw(st.integers(1, 24)), draw(st.sampled_from([64, 128]))
    members = 1 if mixer is Mixer.MLA else draw(st.integers(1, 16))
    format, replicates = draw(st.sampled_from(FORMATS)), mixer is Mixer.ATTENTION
    return Heads(mixer, groups, groups * members, size, size, size, format, replicates)


@given(heads(), st.integers(1, 32))
def test_every_head_is_on_one_rank_with_its_own_group(kind, ranks):
    plans = plan_heads([kind], ranks)
    assert bool(plans) == bool(why_unfit(kind, ranks))
    for plan in plans:
        members, held = kind.heads // kind.groups, []
        for rank in range(ranks):
            slots = plan.held(rank)
            own = range(slots.start * plan.slot_heads, slots.stop * plan.slot_heads)
            assert len(slots) <= plan.slots
            assert {head // members for head in own} == set(plan.held_groups(rank)) or not own
            held += own
        assert held == list(range(kind.heads))


@given(heads(), st.integers(2, 32))
def test_stock_vllm_takes_what_it_is_told_of(kind, ranks):
    for plan in plan_heads([kind], ranks):
        groups, count = plan.padded
        assert not why_unfit(kind._replace(groups=groups, heads=count), ranks)


@given(st.integers(2, 32))
def test_two_kinds_in_chunks_keep_the_same_chunks_on_each_rank(ranks):
    full = Heads(Mixer.ATTENTION, 4, 64, 128, 192, 128, FORMATS[2], True, chunks=4)
    plans = plan_heads([full, full._replace(mixer=Mixer.SLIDING_ATTENTION, groups=8)], ranks)
    assert not (plans and ranks in (2, 4, 8, 16))
    for first, second in [plans] if plans else []:
        assert second.slots == 2 * first.slots
        for rank in range(ranks):
            assert [slot // 2 for slot in second.held(rank)[::2]] == [*first.held(rank)]


def test_kinds_with_other_numbers_of_heads_are_each_padded_no_further_than_they_need():
    full = Heads(Mixer.ATTENTION, 8, 64, 128, 128, 128, UNQUANTISED, True)
    plans = plan_heads([full, full._replace(mixer=Mixer.SLIDING_ATTENTION, heads=96)], 3)
    assert [plan.padded for plan in plans] == [(9, 72), (9, 108)]
