"""The VLLM_MOEPAD_* variables."""

import os
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import NamedTuple, TypeVar

from moepad.shared.aiter_pad import Scope
from moepad.shared.errors import BadInputError
from moepad.shared.registry import FIX_IDS, RETIRED_IDS

DISABLE = "VLLM_MOEPAD_DISABLE"
STRICT = "VLLM_MOEPAD_STRICT"
AITER_SCOPE = "VLLM_MOEPAD_AITER_SCOPE"
ALIGN = "VLLM_MOEPAD_ALIGN"
WIDTHS = "VLLM_MOEPAD_WIDTHS"
GUARD = "VLLM_MOEPAD_GUARD"
DRY_RUN = "VLLM_MOEPAD_DRY_RUN"
VARIABLES = (DISABLE, STRICT, AITER_SCOPE, ALIGN, WIDTHS, GUARD, DRY_RUN)

E = TypeVar("E", bound=Enum)
_SWITCH = {"1": True, "true": True, "0": False, "false": False}


class Align(Enum):
    """The values of VLLM_MOEPAD_ALIGN."""

    NEEDED = "needed"
    FAST = "fast"


class Widths(Enum):
    """The values of VLLM_MOEPAD_WIDTHS."""

    AUTO = "auto"
    """`own`, but for saved tensors whatever they were saved with."""
    OWN = "own"
    EQUAL = "equal"


class Guard(Enum):
    """The values of VLLM_MOEPAD_GUARD."""

    RULES = "rules"
    PROVE = "prove"
    OFF = "off"


class SettingsError(BadInputError):
    pass


def _checked(variable: str, text: str, valid: Iterable[str]) -> str:
    word = text.strip().lower()
    if word not in valid:
        raise SettingsError(
            f"{variable} has the unknown value {text.strip()!r}; valid: {', '.join(valid)}"
        )
    return word


def _choice(env: Mapping[str, str], variable: str, default: E) -> E:
    kind, text = type(default), env.get(variable, "").strip() or default.value
    return kind(_checked(variable, text, [member.value for member in kind]))


def _switch(env: Mapping[str, str], variable: str) -> bool:
    return _SWITCH[_checked(variable, env.get(variable, "").strip() or "0", _SWITCH)]


def wants_dry_run(env: Mapping[str, str] = os.environ) -> bool:
    """Whatever is wrong with the settings, its own value included."""
    return _SWITCH.get(env.get(DRY_RUN, "").strip().lower() or "0", True)


class Settings(NamedTuple):
    disabled: frozenset[str] = frozenset()
    strict: bool = False
    aiter_scope: Scope = Scope.ALL
    align: Align = Align.NEEDED
    widths: Widths = Widths.AUTO
    guard: Guard = Guard.RULES
    dry_run: bool = False

    @classmethod
    def from_env(cls, env: Mapping[str, str] = os.environ) -> "Settings":
        disabled = {
            _checked(DISABLE, word, ("all", *FIX_IDS, *RETIRED_IDS))
            for word in env.get(DISABLE, "").split(",")
            if word.strip()
        }
        return cls(
            frozenset(FIX_IDS if "all" in disabled else disabled),
            _switch(env, STRICT),
            _choice(env, AITER_SCOPE, Scope.ALL),
            _choice(env, ALIGN, Align.NEEDED),
            _choice(env, WIDTHS, Widths.AUTO),
            _choice(env, GUARD, Guard.RULES),
            _switch(env, DRY_RUN),
        )
