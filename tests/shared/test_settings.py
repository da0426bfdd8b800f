import pytest

from moepad.shared.aiter_pad import Scope
from moepad.shared.registry import FIX_IDS
from moepad.shared.settings import (
    AITER_SCOPE,
    ALIGN,
    DISABLE,
    DRY_RUN,
    GUARD,
    STRICT,
    WIDTHS,
    Align,
    Guard,
    Settings,
    SettingsError,
    Widths,
)


def test_unset_and_empty_mean_the_defaults():
    defaults = Settings(frozenset(), False, Scope.ALL)
    assert Settings.from_env({}) == defaults
    assert Settings.from_env({DISABLE: " , ", STRICT: "", AITER_SCOPE: " "}) == defaults


def test_case_and_spaces_are_forgiven():
    env = {
        DISABLE: " Finalize-Width , lora-slice,",
        STRICT: " 1 ",
        AITER_SCOPE: "BIAS-FREE ",
        ALIGN: "Fast",
        WIDTHS: "EQUAL",
        GUARD: " Prove",
        DRY_RUN: "True ",
    }
    assert Settings.from_env(env) == (
        {"finalize-width", "lora-slice"},
        True,
        Scope.BIAS_FREE,
        Align.FAST,
        Widths.EQUAL,
        Guard.PROVE,
        True,
    )


def test_all():
    assert Settings.from_env({DISABLE: "ALL"}).disabled == set(FIX_IDS)


@pytest.mark.parametrize(
    ("variable", "valid"),
    [(DISABLE, "reload-padding"), (STRICT, "0"), (AITER_SCOPE, "bias-free"), (ALIGN, "fast")],
)
def test_an_unknown_value_lists_the_valid_ones(variable, valid):
    with pytest.raises(SettingsError, match=f"{variable} .*'typo'; valid: .*{valid}"):
        Settings.from_env({variable: "typo"})
