"""Text from a log, a report or a server, made harmless to show."""

import re

HIDDEN = "(hidden)"
_ESCAPES = re.compile(r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")


def _address_only(found: re.Match[str]) -> str:
    scheme, slashes, rest = found[0].partition("://")
    if not slashes:  # `user:password@host`. An image's digest has an `@` too.
        user, _, host = found[0].rpartition("@")
        return f"{HIDDEN}@{host}" if ":" in user and not host.startswith("sha256:") else found[0]
    user, _, host = rest.rpartition("@")
    address, _, query = host.partition("?")
    if "?" in user:  # the `@` may be the password's or the query's, so neither side is safe
        return f"{scheme}://{HIDDEN}"
    if user:
        address = f"{HIDDEN}@{address}"
    return f"{scheme}://{address}?{HIDDEN}" if query else f"{scheme}://{address}"


def without_credentials(text: str) -> str:
    """Hides the user, the password and the query of every address in it."""
    return re.sub(r"\S+", _address_only, text) if "@" in text or "://" in text else text


def printable(text: str) -> str:
    """Without credentials, escape codes, and whatever else a terminal obeys or XML forbids.
    Lines are kept."""
    text = without_credentials(_ESCAPES.sub("", text))
    if text.isprintable():
        return text
    return "".join(char for char in text if char.isprintable() or char in "\n\t")


def one_line(text: object) -> str:
    return " ".join(printable(str(text)).split())
