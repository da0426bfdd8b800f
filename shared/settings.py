"""The VLLM_MOEPAD_* variables."""

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from moepad.shared.aiter_pad import Scope
from moepad.shared.alignment import Align
from moepad.shared.errors import BadInputError
from moepad.shared.registry import FIX_IDS, RETIRED_IDS

DISABLE = "VLLM_MOEPAD_DISABLE"
STRICT = "VLLM_MOEPAD_STRICT"
AITER_SCOPE = "VLLM_MOEPAD_AITER_SCOPE"
ALIGN = "VLLM_MOEPAD_ALIGN"
VARIABLES = (DISABLE, STRICT, AITER_SCOPE, ALIGN)

_SWITCH = {"1": True, "true": True, "0": False, "false": False}


class SettingsError(BadInputError):
    pass


def _checked(variable: str, text: str, valid: Iterable[str]) -> str:
    word = text.strip().lower()
    if word not in valid:
        raise SettingsError(
            f"{variable} has the unknown value {text.strip()!r}; valid: {', '.join(valid)}"
        )
    return word


class Settings(NamedTuple):
    disabled: frozenset[str] = frozenset()
    strict: bool = False
    aiter_scope: Scope = Scope.ALL
    align: Align = Align.NEEDED

    @classmethod
    def from_env(cls, env: Mapping[str, str] = os.environ) -> "Settings":
        disabled = {
            _checked(DISABLE, word, ("all", *FIX_IDS, *RETIRED_IDS))
            for word in env.get(DISABLE, "").split(",")
            if word.strip()
        }
        strict = _checked(STRICT, env.get(STRICT, "").strip() or "0", _SWITCH)
        scopes = [scope.value for scope in Scope]
        scope = _checked(AITER_SCOPE, env.get(AITER_SCOPE, "").strip() or "all", scopes)
        align = _checked(ALIGN, env.get(ALIGN, "").strip() or "needed", [a.value for a in Align])
        return cls(
            frozenset(FIX_IDS if "all" in disabled else disabled),
            _SWITCH[strict],
            Scope(scope),
            Align(align),
        )
