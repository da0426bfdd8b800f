"""Typed look-ups in a config, with errors that name the key."""

from moepad.preflight.inputs.files import Json
from moepad.preflight.text import describe
from moepad.shared.errors import BadInputError

LARGEST = 2**20


def first_key(config: Json, *keys: str) -> str | None:
    return next((key for key in keys if config.get(key) is not None), None)


def whole(value: object, key: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= LARGEST:
        raise BadInputError(
            f"'{key}' must be a whole number from {least} to {LARGEST}, not {describe(value)}"
        )
    return value


def number(config: Json, *keys: str, default: int | None = None, least: int = 1) -> int:
    """The value of the first of `keys` that is there."""
    key = first_key(config, *keys)
    if key is not None:
        return whole(config[key], key, least)
    if default is None:
        raise BadInputError("the config has no " + " or ".join(f"'{key}'" for key in keys))
    return default


def word(config: Json, *keys: str) -> str:
    """The text under the first of these keys, in lower case. Empty if there is none."""
    key = first_key(config, *keys)
    if key is None:
        return ""
    if not isinstance(config[key], str):
        raise BadInputError(f"'{key}' must be a string, not {describe(config[key])}")
    return str(config[key]).lower()


def section(config: Json, *keys: str) -> Json:
    key = first_key(config, *keys)
    if key is None:
        return {}
    if not isinstance(config[key], dict):
        raise BadInputError(f"{describe(key)} must be an object, not {describe(config[key])}")
    return dict(config[key])


def items(config: Json, *keys: str) -> list[object]:
    key = first_key(config, *keys)
    if key is None:
        return []
    if not isinstance(config[key], list):
        raise BadInputError(f"'{key}' must be a list, not {describe(config[key])}")
    return list(config[key])
