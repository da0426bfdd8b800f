"""Takes over a launcher once it has its VllmConfig, which is before it starts any engine."""

import itertools
import os
import socket
import sys
from types import TracebackType
from typing import Any, NoReturn
from unittest import mock

from moepad.guard.dry_run import outcome
from moepad.shared.fix import Function, Patch
from moepad.shared.patching import Hooks
from moepad.shared.settings import GUARD, Guard

_ANY_LAYOUTS_GPUS = 2**16


def _run(config: Any) -> NoReturn:
    from moepad.guard.dry_run import build

    try:
        found = build.every_rank(config)
    except Exception as error:  # not the model's: those are findings
        found = outcome.of_setting_up(error)
    outcome.finish(found)


def _wrap_config(original: Function) -> Function:
    def create_engine_config(*args: Any, **kwargs: Any) -> NoReturn:
        from vllm.platforms import current_platform

        try:
            # One GPU can stand for all of a layout's.
            with mock.patch.object(current_platform, "device_count", lambda: _ANY_LAYOUTS_GPUS):
                config = original(*args, **kwargs)
        except Exception as error:
            outcome.finish(outcome.of_flags(error))
        _run(config)

    return create_engine_config


def _wrap_executor(_: Function) -> Function:
    """Starts the dry run in a program that makes its VllmConfig itself."""
    return lambda executor, vllm_config, *_, **__: _run(vllm_config)


def _wrap_supervisor(original: Function) -> Function:
    """It would start a server for each DP rank, and take their exit for a failure."""

    def run_dp_supervisor(args: Any) -> None:
        from vllm.engine.arg_utils import AsyncEngineArgs

        first = sys.modules[original.__module__]._build_vllm_dp_server_args(args, 0)
        AsyncEngineArgs.from_cli_args(first).create_engine_config()

    return run_dp_supervisor


def _wrap_inspection(_: Function) -> Function:
    """vLLM imports the model in another process, to keep this one fit to fork. It will not fork."""
    return lambda inspect_model: inspect_model()


def _wrap_serving(_: Function) -> Function:
    return lambda *_, **__: _give_up("this command serves without an engine")


def _give_up(problem: str) -> NoReturn:
    outcome.finish(outcome.undetermined(problem))


def _bind_nothing() -> None:
    """Launchers bind before they read their flags, also from a `__main__` that no patch reaches."""
    ports = itertools.count(49152)  # vLLM asks for free ones until it has enough that differ
    replacements: dict[str, Function] = {
        "bind": lambda *_: None,
        "listen": lambda *_: None,
        "getsockname": lambda _: ("127.0.0.1", next(ports)),
    }
    for name, replacement in replacements.items():
        setattr(socket.socket, name, replacement)


def _uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """A launcher checks some flags by itself, and Python would exit with 1."""
    if isinstance(error, Exception):
        outcome.finish(outcome.of_flags(error))
    sys.__excepthook__(kind, error, trace)


PATCHES = (
    Patch("vllm.engine.arg_utils", "EngineArgs.create_engine_config", _wrap_config),
    Patch("vllm.v1.executor.abstract", "Executor.__init__", _wrap_executor, optional=True),
    Patch(
        "vllm.model_executor.models.registry", "_run_in_subprocess", _wrap_inspection, optional=True
    ),
    Patch("uvicorn.server", "Server.__init__", _wrap_serving, optional=True),
    *(
        Patch(
            f"vllm.entrypoints.{package}.dp_supervisor",
            "run_dp_supervisor",
            _wrap_supervisor,
            optional=True,
        )
        for package in ("openai", "launchers")
    ),
)


def install() -> None:
    os.environ[GUARD] = Guard.RULES.value  # `off` has no verdict, and `prove` takes GPU memory
    _bind_nothing()
    sys.excepthook = _uncaught
    Hooks(PATCHES, _give_up).start()  # it must never become a real start
