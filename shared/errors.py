"""Exit codes, and the errors that a command shows as one message with no traceback."""

from collections.abc import Iterable
from enum import IntEnum


class Exit(IntEnum):
    FINE = 0
    PROBLEM = 1
    BAD_INPUT = 2
    UNDETERMINED = 3
    INTERRUPTED = 130


class CommandError(Exception):
    exit_code = Exit.PROBLEM


class BadInputError(CommandError, ValueError):
    exit_code = Exit.BAD_INPUT


class UndeterminedError(CommandError):
    """This machine or install cannot answer the question."""

    exit_code = Exit.UNDETERMINED


class DeviceNeededError(RuntimeError):
    """A constructor does, in a build without weights, what only a real start can."""


def worst(codes: Iterable[Exit]) -> Exit:
    """A known problem outranks what could not be determined."""
    found = set(codes)
    return next((code for code in (Exit.PROBLEM, Exit.UNDETERMINED) if code in found), Exit.FINE)
