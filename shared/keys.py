"""Keeps a server's API keys out of every message."""

import os
import re
from collections.abc import Sequence

HIDDEN = "(hidden)"
_FLAG = r"--(?:api[-_]k(?:ey?)?|hf[-_]token)"
_IN_TEXT = re.compile(
    rf"""(?s)({_FLAG}['"]?[\s=,]+).+?(?=\s--[a-z]|$)|(api[-_]?key['"]?: ?).+"""
    r"""|((?:KEY|TOKEN|SECRET|PASSWORD)=)(?:"[^"]*|'[^']*|\S+)""",
    re.IGNORECASE,
)
_FLAG_LIKE = re.compile(r"--|-[a-zA-Z]{1,4}(\d?$|[.=])")


def hide_keys(text: str) -> str:
    return _IN_TEXT.sub(lambda found: (found[1] or found[2] or found[3]) + HIDDEN, text)


def _is_no_key(word: str) -> bool:
    """But a variable to resolve or set, a shell's operator, or the model."""
    return bool(re.match(r"\$[{(A-Z]|VLLM_\w+=|[\d&]?[>&|;\\]", word)) or os.path.exists(word)


def without_keys(words: Sequence[str]) -> list[str]:
    """A command line whose `--api-key`, which takes a list, has one harmless value."""
    kept: list[str] = []
    taken = None  # How many keys have followed the flag.
    for word in words:
        if flag := re.fullmatch(rf"({_FLAG})(=\S*)?", word):
            kept.append(f"{flag[1]}={HIDDEN}")
            taken = None if flag[2] else 0
        elif taken is None or _FLAG_LIKE.match(word) or (taken and _is_no_key(word)):
            kept.append(word)
            taken = None
        else:
            kept += [";"] * word.endswith(";")
            taken = None if kept[-1].startswith((";", "--hf")) else taken + 1
    return kept
