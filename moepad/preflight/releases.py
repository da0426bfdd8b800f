"""The vLLM releases whose rules are known. A release is its minor number: 32 for 0.32.0."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError

# The project's one list of releases: `make sweep` installs each of these.
KNOWN = {minor: f"0.{minor}.{int(minor in (25, 27))}" for minor in range(24, 37)}
OLDEST, NEWEST = min(KNOWN), max(KNOWN)
VERSION = re.compile(r"v?(\d{1,4})\.(\d{1,4})(\.\d{1,4})?([a-z.+-][\w.+-]*)?", re.ASCII)


@dataclass(frozen=True)
class Span:
    """The releases from `first` to `last`. An open end also takes in those added later."""

    first: int | None = None
    last: int | None = None

    def __post_init__(self) -> None:
        ends = [end for end in (self.first, self.last) if end is not None]
        if not KNOWN.keys() >= set(ends) or ends != sorted(ends):
            raise ValueError(f"{self.first} to {self.last} is no span of known releases")

    def __contains__(self, release: int) -> bool:
        return (self.first or release) <= release <= (self.last or release)

    def __str__(self) -> str:
        if self.first and self.last:
            single = self.first == self.last
            return f"in 0.{self.first}" if single else f"0.{self.first} to 0.{self.last}"
        if self.first:
            return f"from 0.{self.first}"
        return f"through 0.{self.last}" if self.last else "in every release"


class Release(NamedTuple):
    """The release whose rules apply."""

    minor: int
    assumption: str | None = None
    """In words, if it is not the one that was named."""
    is_unknown: bool = False
    """Whether a version was named or installed that has no rules."""


def _by_default(why: str) -> Release:
    return Release(NEWEST, f"{why}: assumed {KNOWN[NEWEST]} (--vllm names another)")


def _in_place_of(version: str, minor: int) -> Release:
    words = f"vLLM {plain(version)} is not a known release: assumed {KNOWN[minor]}"
    return Release(minor, words, is_unknown=True)


def installed_version() -> str | None:
    if find_spec("vllm") is None:  # far quicker to learn than from the metadata
        return None
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("vllm")
    except PackageNotFoundError:
        return None


def release_of_image(image: str) -> Release:
    """The release in a tag such as `v0.32.0-cu129` or `rocm7.1_vllm_0.32.0_20261001`."""
    tag = image.partition("@")[0].rpartition("/")[2].partition(":")[2]
    start = "^v?|" if "vllm" in image.lower() else ""  # Another image's version may be its own.
    if found := re.search(
        rf"(?:{start}vllm[-_]?v?)(0\.\d\d(\.\d+)?(rc\d+|\.dev\d+)?)(?![\d.])", tag
    ):
        return resolve_release(found[1])
    if "nightly" in tag:
        return _in_place_of("nightly", NEWEST)
    return _by_default("the image's tag does not name its vLLM")


def resolve_release(asked: str | None) -> Release:
    """The release of the version that was asked for, or else of the installed one."""
    version = installed_version() if asked is None else asked.strip().lower()
    if version is None:
        return _by_default("vLLM is not installed")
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
            return Release(release)
    return _in_place_of(version, release)
