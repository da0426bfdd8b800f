"""The vLLM releases whose rules are known. A release is its minor number: 32 for 0.32.0."""

import re
from functools import cache

from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError

KNOWN = {minor: f"0.{minor}.{int(minor in (25, 27))}" for minor in range(24, 36)}
OLDEST, NEWEST = min(KNOWN), max(KNOWN)
VERSION = re.compile(r"v?(\d{1,4})\.(\d{1,4})(\.\d{1,4})?([a-z.+-][\w.+-]*)?", re.ASCII)


@cache
def listed(spec: str, release: int) -> tuple[str, ...]:
    """The words of `spec` that hold in `release`.

    `word` always holds, `word@27` from 0.27 on, and `word@24-26` from 0.24 to 0.26.
    """
    words = []
    for entry in spec.split():
        word, _, span = entry.partition("@")
        first, _, last = span.partition("-")
        if int(first or OLDEST) <= release <= int(last or NEWEST):
            words.append(word)
    return tuple(words)


def installed_version() -> str | None:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("vllm")
    except PackageNotFoundError:
        return None


def resolve_release(asked: str | None) -> tuple[int, str | None]:
    """The release whose rules apply, and what was assumed if it is not the one named."""
    version = installed_version() if asked is None else asked.strip().lower()
    if version is None:
        return NEWEST, f"vLLM is not installed: assumed {KNOWN[NEWEST]} (--vllm names another)"
    match = VERSION.fullmatch(version)
    if match is None and asked is not None:
        raise BadInputError(f"--vllm '{plain(asked)}' is not a version such as {KNOWN[NEWEST]}")
    release = NEWEST
    if match:
        major, minor, patch, suffix = int(match[1]), int(match[2]), match[3], match[4] or "+"
        # A build from a checkout without tags calls itself 0.1.dev1+g..., whatever its age.
        if major == 0 and not (minor <= 1 and "dev" in suffix):
            release = min(max(minor, OLDEST), NEWEST)
        same = f"{major}.{minor}{patch}" == KNOWN[release] or (
            patch is None and (major, minor) == (0, release)
        )
        if same and suffix.startswith("+"):
            return release, None
    return release, f"vLLM {plain(version)} is not a known release: assumed {KNOWN[release]}"
