"""Finds out what the plugin pads in the real model, by building one rank of it without data."""

import json
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from moepad.harness.configure import inspect_models_here
from moepad.harness.process.groups import describe_error
from moepad.load_fix.reshard.features import draft_of
from moepad.prove.whole.request import Source, WholeRequest
from moepad.shared import admission, fix_log
from moepad.shared.padded_heads import plans_of
from moepad.shared.plan import WHOLE_MODEL
from moepad.shared.state import state_of


class PaddedParts(NamedTuple):
    is_padded: bool = False
    """Whether anything besides the experts is."""
    error: str = ""
    """Why vLLM did not build the model, if it did not."""
    pass_file: Path | None = None
    """For a model on trial: the file that would admit it."""

    @property
    def is_refused(self) -> bool:
        return self.error.startswith(fix_log.RefusedError.__name__)


def _folder(source: Source, scratch: Path) -> str:
    if source.folder:
        return str(source.folder)
    scratch.mkdir()
    (scratch / "config.json").write_text(json.dumps(source.config))
    return str(scratch)


def real_config(request: WholeRequest, scratch: Path, parallel: dict[str, Any]) -> Any:
    """The VllmConfig that the operator's server would have, but for the `parallel` settings."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    inspect_models_here()
    settings = request.settings | parallel
    if request.draft:
        own = {"model": _folder(request.draft, scratch / "draft")}
        settings["speculative_config"] = settings["speculative_config"] | own
    return EngineArgs(
        _folder(request.model, scratch / "model"),
        hf_overrides=request.hf_overrides,
        skip_tokenizer_init=True,
        language_model_only=True,
        enforce_eager=True,
        gpu_memory_utilization=0.01,
        distributed_executor_backend="mp",
        **settings,
    ).create_engine_config()


def find(rank: int, scratch: Path, request: WholeRequest, on_trial: bool) -> PaddedParts:
    from moepad.guard.dry_run import build, lone_rank
    from moepad.harness import meta_build

    admission.this_process.assumed, found = on_trial, PaddedParts()
    try:
        config = real_config(request, scratch, request.parallel)
        has_padded_heads = bool(plans_of(config.model_config) or plans_of(draft_of(config)))
        found = PaddedParts(has_padded_heads, "", admission.admitted_by(config.model_config))
        with meta_build.without_a_context():
            build.create_worker(config)
            with lone_rank.as_rank(config, 0) as own:
                models = [meta_build.build_model(own, own.model_config), *build.drafts(own)]
    except Exception as error:
        traceback.print_exc()
        return found._replace(error=describe_error(error))
    fixes = {state_of(each).resharded_by for model in models for each in model.modules()}
    return found._replace(is_padded=found.is_padded or not fixes.isdisjoint(WHOLE_MODEL))
