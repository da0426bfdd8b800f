"""Why there is no verdict, or no sizes to report. Each ends up in the report."""

from moepad.shared.errors import UndeterminedError


class UnresolvedError(UndeterminedError):
    """A value that bears on the verdict is known only once the launcher runs."""


class NotModelledError(Exception):
    """The preflight has no rules for this, so it cannot call it right or wrong."""


class NoBackendError(Exception):
    """vLLM would find no kernel for this deployment and stop."""


class SizeRefusedError(NoBackendError):
    """vLLM would stop at this layer's size, before it loads any weight."""
