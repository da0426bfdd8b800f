"""The one wrapper around vLLM's `initialize_model`, and the ordered list of steps that it runs."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from moepad.shared.fix import Function, ModelBuild, Patch, Stage, Step
from moepad.shared.formats import is_a
from moepad.shared.layers import engine_setting, kinds_of_layers
from moepad.shared.patching import Hooks

UTILS = "vllm.model_executor.model_loader.utils"
_steps: dict[Step, list[Hooks]] = {}
"""Fixes may share a step. It runs once, until the last of them gives up."""
_under_way: ContextVar[ModelBuild | None] = ContextVar("building", default=None)


def add(steps: Sequence[Step], owner: Hooks) -> None:
    """The `owner`'s patches must include PATCH."""
    for step in steps:
        _steps.setdefault(step, []).append(owner)


def _run(build: ModelBuild, *stages: Stage) -> None:
    for step in sorted(_steps, key=lambda step: step.stage):
        if step.stage in stages and not all(owner.abandoned for owner in _steps[step]):
            step.run(build)


def is_under_way() -> bool:
    return _under_way.get() is not None


def current_model_config() -> Any:
    """The ModelConfig of what is being built. vLLM builds a draft under its target's VllmConfig."""
    build = _under_way.get()
    return build.model_config if build else engine_setting("model_config")


def built(config: Any, model_config: Any, model: Any) -> ModelBuild:
    return ModelBuild(config, model_config, model, kinds_of_layers(model))


def _wrap_initialize(original: Function) -> Function:
    def initialize_model(*args: Any, **kwargs: Any) -> Any:
        if _under_way.get():  # a multimodal model builds its language model in the same way
            return original(*args, **kwargs)
        # By their classes, which outlast the parameters' names.
        config, model_config = (
            next((each for each in (*args, *kwargs.values()) if is_a(type(each), name)), None)
            for name in ("VllmConfig", "ModelConfig")
        )
        if config is None:
            return original(*args, **kwargs)
        build = ModelBuild(config, model_config or config.model_config)
        token = _under_way.set(build)
        try:
            _run(build, Stage.BEFORE)
            build = built(config, build.model_config, original(*args, **kwargs))
            _run(build, Stage.MEND, Stage.CHECK, Stage.JUDGE)
        except Exception as error:
            build.error = error
            _run(build, Stage.FAILED)
            raise
        finally:
            _under_way.reset(token)
        return build.model

    return initialize_model


PATCH = Patch(UTILS, "initialize_model", _wrap_initialize)
