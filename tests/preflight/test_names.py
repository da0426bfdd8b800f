import pytest

from moepad.preflight.names import Backend, listed
from moepad.preflight.releases import KNOWN


def test_an_entry_holds_only_in_its_span():
    entries = (
        Backend.TRITON,
        Backend.AITER.since(27),
        Backend.MARLIN.between(25, 26),
        Backend.HUMMING.through(24),
    )
    assert [listed(entries, release)[1:] for release in (24, 25, 26, 27, max(KNOWN))] == [
        ["HUMMING"], ["MARLIN"], ["MARLIN"], ["AITER"], ["AITER"],
    ]  # fmt: skip


@pytest.mark.parametrize(("first", "last"), [(2, 26), (27, 270), (31, 27)])
def test_a_mistyped_span_is_refused(first, last):
    with pytest.raises(ValueError, match="no span of known releases"):
        Backend.MARLIN.between(first, last)
