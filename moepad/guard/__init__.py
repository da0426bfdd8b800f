"""What a server does for itself: a verdict before it loads, and metrics. See docs/operating.md."""

from functools import partial

import wrapt

from moepad.guard import engine, metrics, reloads, start
from moepad.shared import admission, building, fix_log
from moepad.shared.patching import Hooks
from moepad.shared.settings import Guard, Settings


def install() -> None:
    """Does not import vLLM. A part that does not fit this vLLM only says so."""
    wrapt.register_post_import_hook(engine.offer, engine.CORE)
    warn = partial(fix_log.logger.warning, "moepad: the guard is blind to one step of a load: %s")
    on_build = Hooks([building.PATCH], warn)
    building.add(start.STEPS, on_build)
    on_build.start()
    for patch in (*start.LATER, *reloads.PATCHES):
        Hooks([patch], warn).start()
    warn = partial(fix_log.logger.warning, "moepad: there will be no metrics: %s")
    Hooks((*engine.PATCHES, *metrics.PATCHES), warn).start()
    settings = Settings.from_env()
    if settings.guard is Guard.PROVE:
        from moepad.guard import proof

        admission.this_process.prove_now = proof.admit
    if settings.dry_run:
        from moepad.guard.dry_run import launcher

        launcher.install()
