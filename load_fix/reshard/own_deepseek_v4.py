"""Widens the attention sinks of DeepSeek-V4 and V4.1, and of their drafts.

The parameter has the length that the attention kernel wants, and no loader: each of these models,
in each vendor's copy, slices the checkpoint's sinks by the config's number of heads. So they are
widened on their way into whichever model has been built.
"""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from moepad.load_fix.reshard.heads import plans_by_mixer
from moepad.load_fix.reshard.own_code import widened_sinks
from moepad.shared.fix import ModelBuild, Stage, Step
from moepad.shared.head_plan import Mixer

if TYPE_CHECKING:
    from torch import Tensor


def _widen_sinks(build: ModelBuild) -> None:
    plan = plans_by_mixer(build.model_config.hf_text_config).get(Mixer.GROUPED_MLA)
    if plan is None:
        return
    original = build.model.load_weights

    @functools.wraps(original)
    def load_weights(weights: Iterable[tuple[str, "Tensor"]], *args: Any, **kwargs: Any) -> Any:
        return original(widened_sinks(weights, plan, "attn_sink"), *args, **kwargs)

    build.model.load_weights = load_weights


STEP = Step(Stage.MEND, _widen_sinks)
