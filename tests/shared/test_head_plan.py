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
