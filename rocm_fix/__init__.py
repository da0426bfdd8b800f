"""Fixes for AMD backends."""


def register() -> None:
    # vLLM only logs an error in a plugin's import, but stops on one in its call.
    from moepad.shared.plugin import register_package

    register_package(__name__)
