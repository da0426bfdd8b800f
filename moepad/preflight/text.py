"""Text from a config, a path or a flag, made harmless to print."""

from moepad.shared.keys import hide_keys

MARKUP = frozenset("|`<>[]*\\")


def plain(value: object, limit: int = 60) -> str:
    """`value` on one line, without keys, control characters, or table and Markdown markup."""
    text = hide_keys(str(value)[: 10 * limit])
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
