"""Text from a config, a path or a flag, made harmless to print."""

import re

from moepad.shared.text import without_credentials

MARKUP = frozenset("|`<>[]*\\")


def plain(value: object, limit: int = 60) -> str:
    """`value` on one line, without credentials, control characters or markup."""
    text = without_credentials(str(value))
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    return "".join(char if char.isprintable() and char not in MARKUP else "?" for char in text)


def describe(value: object) -> str:
    """A JSON value as an error message names it."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    if isinstance(value, str):
        return f"'{plain(value)}'"
    return "null" if value is None else plain(value).lower()


def kind_of(value: object) -> str:
    """As `describe`, for a value that may be a secret."""
    return "text" if isinstance(value, str) else describe(value)


def flag_name(word: str) -> str:
    """A flag without the value that may be joined to it."""
    name = re.split(r"[\s=]", word.strip(), maxsplit=1)[0]
    is_short = name.startswith("-") and not name.startswith("--")
    return plain(name[:2] + "..." if is_short and len(name) > len("-pcp") else name)
