"""What a server does for itself: a verdict before it loads, and metrics. See docs/operating.md."""

import wrapt

from moepad.guard import engine, metrics, start
from moepad.shared import fix_log
from moepad.shared.patching import Hooks
from moepad.shared.settings import Settings


def install() -> None:
    """Imports neither the rules nor vLLM. A part that does not fit this vLLM only says so."""
    wrapt.register_post_import_hook(engine.offer, engine.CORE)
    for name, patches in (
        ("the guard cannot tell whether a layout is safe", start.PATCHES),
        ("there will be no metrics", (*engine.PATCHES, *metrics.PATCHES)),
    ):

        def give_up(problem: str, name: str = name) -> None:
            fix_log.logger.warning("moepad: %s: %s", name, problem)

        Hooks(patches, give_up).start()
    if Settings.from_env().dry_run:
        from moepad.guard.dry_run import launcher

        launcher.install()
