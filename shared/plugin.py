"""What the three `vllm.general_plugins` entry points do."""

import functools
import os
import sys
from importlib import import_module
from types import ModuleType

import wrapt

from moepad.shared import building, fix_log, settings, worker_rpc
from moepad.shared.errors import Exit
from moepad.shared.fix import Fix
from moepad.shared.patching import Hooks
from moepad.shared.registry import FIX_MODULES, load_fix


class StartupError(SystemExit, ValueError):
    """Uncaught, it ends `vllm serve` with its message and no traceback."""


def _declare_variables(envs: ModuleType) -> None:
    """Known variables pass vLLM's check, reach Ray's workers and enter the compile cache key."""
    known = getattr(envs, "environment_variables", {})
    for name in settings.VARIABLES:
        known[name] = functools.partial(os.getenv, name, "")
    # No setting. A graph that was compiled under a wheel with other fixes may have other shapes.
    known["VLLM_MOEPAD_FIXES"] = functools.partial(",".join, FIX_MODULES)


@functools.cache
def _install_common_hooks() -> None:
    wrapt.register_post_import_hook(_declare_variables, "vllm.envs")
    wrapt.register_post_import_hook(worker_rpc.offer, "vllm.v1.worker.worker_base")
    # By name, as the fixes are. It has no entry point, which a VLLM_PLUGINS list could leave out.
    import_module("moepad.guard").install()


def _install(fix: Fix) -> None:
    def stand_down(problem: str) -> None:
        fix_log.engine.fixes[fix.id].patched = False
        fix_log.unrecognised(fix.id, problem)

    record = fix_log.engine.fixes[fix.id]
    record.hook, record.patched = "installed", True
    hooks = Hooks((*fix.patches, building.PATCH) if fix.steps else fix.patches, stand_down)
    building.add(fix.steps, hooks)
    hooks.start()


def register_package(package: str) -> None:
    """Install the fixes that live in `package`. Calling it again changes nothing."""
    try:
        disabled = settings.Settings.from_env().disabled
    except settings.SettingsError as error:
        if settings.wants_dry_run():  # where exit code 1 means a broken layout
            print(f"moepad: {error}", file=sys.stderr)
            raise StartupError(int(Exit.BAD_INPUT)) from None
        raise StartupError(f"moepad: {error}") from None
    _install_common_hooks()
    for fix_id, module in FIX_MODULES.items():
        entry = fix_log.engine.fixes[fix_id]
        if not module.startswith(package + ".") or entry.hook not in ("not-loaded", "disabled"):
            continue
        if fix_id in disabled:
            entry.hook = "disabled"
        else:
            _install(load_fix(fix_id))
