"""Why a layer has no sizes to report. Both end up in the report, not in a traceback."""


class NotModelledError(Exception):
    """The preflight has no rules for this, so it cannot call it right or wrong."""


class NoBackendError(Exception):
    """vLLM would find no kernel for this deployment and stop."""


class SizeRefusedError(NoBackendError):
    """vLLM would stop at this layer's size, before it loads any weight."""
