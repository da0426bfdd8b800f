"""The record that a config carries once its heads are padded, from the front end to the workers."""

from typing import Any, NamedTuple

from moepad.shared.head_plan import HeadPlan, Mixer
from moepad.shared.linear_formats import Config

KEY = "moepad_padded_heads"


class PaddedHeads(NamedTuple):
    plans: list[HeadPlan]
    given: dict[str, Any]
    """The checkpoint's own values of the keys that were changed."""

    def as_json(self) -> dict[str, Any]:
        return {"plans": [list(each) for each in self.plans], "given": self.given}


def padded_heads(text: Config) -> PaddedHeads:
    """The padded heads that a language model's config records."""
    record = text.get(KEY) or {"plans": [], "given": {}}
    plans = [HeadPlan(Mixer(mixer), *rest) for mixer, *rest in record["plans"]]
    return PaddedHeads(plans, record["given"])


def plans_of(model: Any) -> list[HeadPlan]:
    """Those that a ModelConfig has been padded by."""
    return padded_heads(vars(model.hf_text_config)).plans if model else []
