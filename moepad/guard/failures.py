"""The known faults that an error of vLLM's shows."""

import traceback

from moepad.shared.plan import ALIGN_SHARDS
from moepad.shared.registry import FIX_IDS, load_fix
from moepad.shared.signs import AT_BUILD, first_shown


def shown_by(error: BaseException) -> tuple[str, ...]:
    """Their ids, the error's causes first."""
    signs = [(name, sign) for name, own in AT_BUILD.items() for sign in own]
    signs += [(name, sign) for name in FIX_IDS for sign in load_fix(name).signs]
    found = []
    for text in "".join(traceback.format_exception(error)).split("\nTraceback "):
        lines = text.splitlines()
        for number, line in enumerate(lines):
            if shown := first_shown(line, lines[:number], signs):
                found.append(shown[0])
    return tuple(dict.fromkeys(found))


def fix_for(finding: str) -> str:
    """Empty if it has none."""
    if finding in FIX_IDS:
        return finding
    return ALIGN_SHARDS if finding != "w4a8-alignment" and ALIGN_SHARDS in FIX_IDS else ""
