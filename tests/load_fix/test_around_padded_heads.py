"""What padded heads and a padded vocabulary bring with them, or let through."""

from dataclasses import replace

import pytest

from moepad.matrix.cases import BY_ID
from moepad.shared.settings import DISABLE

pytestmark = pytest.mark.fault("heads-8-tp3")
HEADS = BY_ID["heads-8-tp3"]


@pytest.mark.parametrize("reload", [False, True], ids=["load", "reload"])
@pytest.mark.parametrize(("kv_heads", "tp"), [(16, 6), (4, 3), (2, 3), (4, 6)])
def test_each_kv_scale_lies_beside_its_own_head(in_turn, kv_heads, tp, reload):
    case = replace(HEADS, tp=tp)
    slots = in_turn("rank_around_heads:kv_scales", case, kv_heads, kv_heads, reload)
    assert {head for head, *_ in slots} - {0} == set(range(1, kv_heads + 1))
    for head, *scales in slots:
        assert scales == [head] * 3 if head else min(scales) > 0


def test_scales_of_a_length_that_is_no_count_of_heads_are_refused_by_name(in_turn):
    error = in_turn("rank_around_heads:kv_scales", HEADS, 4, 5, False, may_fail=True)
    assert "RefusedError" in error and "_scale has 5 entries" in error


def test_quantising_in_blocks_at_load_pads_no_head_that_stock_runs(in_turn):
    case = replace(HEADS, tp=4)
    stock = in_turn("rank_around_heads:heads_quantised_in_blocks", case, env={DISABLE: "all"})
    assert in_turn("rank_around_heads:heads_quantised_in_blocks", case) == stock == [5] * 4


@pytest.mark.parametrize(("hidden", "refused"), [(256, True), (384, False)])
def test_an_untried_architecture_needs_a_tp_that_divides_its_hidden_size(in_turn, hidden, refused):
    error = in_turn("rank_around_heads:untried_architecture", HEADS, hidden, may_fail=True)
    assert ("RefusedError" in error and "hidden size" in error) if refused else not error
