"""Which AITER is installed, and whether vLLM's Dockerfile pins the same one."""

import codecs
import re
from pathlib import Path

from moepad.audit.checklist import Item, Result
from moepad.harness import environment
from moepad.shared.errors import BadInputError, UndeterminedError

_PIN = re.compile(r"""^[ \t]*(?i:ARG|ENV)[ \t]+AITER_BRANCH[= \t]+["']?([^\s"'#]+)""", re.MULTILINE)


def identify() -> Item:
    text = "The installed AITER is identified"
    try:
        environment.require_aiter()
    except UndeterminedError as error:
        return Item(
            "aiter", text, "fail" if environment.installed("aiter") else "unknown", str(error)
        )
    if version := environment.installed("amd-aiter"):
        return Item("aiter", text, "pass", f"amd-aiter {version}")
    return Item("aiter", text, "unknown", "`aiter` is importable, but no amd-aiter is installed")


def read_pin(dockerfile: Path) -> str:
    try:
        raw = dockerfile.read_bytes()
    except OSError as error:
        raise BadInputError(f"cannot read {dockerfile}: {error.strerror}") from None
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    pins = set(_PIN.findall(raw.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")))
    literal = sorted(pin for pin in pins if not pin.startswith("$"))
    if len(literal) != 1:
        found = f"several ({', '.join(literal)})" if literal else "none"
        raise BadInputError(
            f"{dockerfile} must set one AITER_BRANCH, as vLLM's docker/Dockerfile.rocm_base does; "
            f"it sets {found}"
        )
    return str(literal[0])


def compare_pin(pin: str, version: str | None) -> Item:
    """Only sameness: AITER's tags are not in date order, so "newer" would prove nothing."""
    public, _, local = (version or "").partition("+")
    commit = re.search(r"(?:^|\.)g([0-9a-f]{7,40})", local)
    result: Result = "unknown"
    if version and re.fullmatch(r"v?\d+\.\d+\S*", pin):
        result = "pass" if pin.removeprefix("v").replace("-", "") == public else "fail"
    elif commit and re.fullmatch(r"[0-9a-f]{7,40}", pin):
        result = "pass" if pin.startswith(commit[1]) or commit[1].startswith(pin) else "fail"
    evidence = f"AITER_BRANCH={pin}, amd-aiter {version or 'not installed'}"
    return Item("pin", "vLLM's AITER_BRANCH is the installed AITER", result, evidence)
