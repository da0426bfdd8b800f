"""A config for each MoE architecture of the installed vLLM."""

import copy
import json
import re
from collections.abc import Iterator
from typing import Any

from transformers import CONFIG_MAPPING, PretrainedConfig
from transformers.models.auto import modeling_auto
from vllm.model_executor.models import registry
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from moepad.preflight.inputs.families import UNKNOWN, family_of
from moepad.preflight.inputs.files import Json
from moepad.preflight.inputs.model import text_config
from moepad.preflight.inputs.routing import RENORMALISES
from tools.compare.grid import FIXTURES

_GIVEN = json.loads((FIXTURES / "architectures.json").read_text())


class _RemoteConfig(PretrainedConfig):  # type: ignore[misc]
    """Takes the place of a config class that comes with a model's checkpoint."""

    def __init__(self, **settings: Any) -> None:
        tables = {
            k: v for k, v in settings.items() if k.endswith("_config") and isinstance(v, dict)
        }
        super().__init__(**settings | {k: _RemoteConfig(**v) for k, v in tables.items()})


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _model_types() -> dict[str, str]:
    """The model types, by architecture and by the letters of the type's own name."""
    types = {_letters(name): name for name in (*CONFIG_MAPPING, *_CONFIG_REGISTRY)}
    for name in ("MODEL_FOR_IMAGE_TEXT_TO_TEXT", "MODEL_FOR_CAUSAL_LM"):
        table = getattr(modeling_auto, f"{name}_MAPPING_NAMES")
        types |= {architecture: kind for kind, architecture in table.items()}
    return types


def _defaults(model_type: str) -> Json:
    kinds = _CONFIG_REGISTRY if model_type in _CONFIG_REGISTRY else CONFIG_MAPPING
    try:
        return dict(json.loads(kinds[model_type]().to_json_string(use_diff=False)))
    except Exception:  # it has no class, or one that wants arguments
        return {}


def _merged(base: Json, over: Json) -> Json:
    nested = (
        key for key in over if isinstance(over[key], dict) and isinstance(base.get(key), dict)
    )
    return copy.deepcopy(base | over | {key: _merged(base[key], over[key]) for key in nested})


def _config(name: str, types: dict[str, str]) -> Json | None:
    """None for a model without experts."""
    own: Json = {}
    for names, settings in _GIVEN["by architecture"].items():
        own = _merged(own, settings if re.match(names, name) else {})
    stem = _letters(name.partition("For")[0])
    kind = own.get("model_type") or types.get(name) or types.get(stem, stem)
    config = _defaults(kind)
    has_experts = re.search(r'(expert|moe_)\w*": [1-9[]', json.dumps(config))
    if not (has_experts or own or family_of([], [name]) is not UNKNOWN):
        return None
    if kind not in _CONFIG_REGISTRY and kind not in CONFIG_MAPPING:
        _CONFIG_REGISTRY[kind] = _RemoteConfig
    text = own.pop("text", {})
    config = _merged(config, own) | {"model_type": kind, "architectures": [name]}
    table = text_config(config)
    table |= ({} if "hidden_size" in table else _GIVEN["without a class"] | table) | text
    for each in (config, table):
        each["tie_word_embeddings"] = False
    return config


def architectures(only: str = "") -> Iterator[tuple[str, Json]]:
    served, types = registry._TEXT_GENERATION_MODELS | registry._MULTIMODAL_MODELS, _model_types()
    for name in served | registry._TRANSFORMERS_SUPPORTED_MODELS:
        if re.search(only, name) and (config := _config(name, types)):
            yield name, config


def supply(config: Json, key: str) -> bool:
    """Whether there was a value to give it."""
    text = text_config(config)
    if key in text or key not in _GIVEN["on demand"]:
        return False
    text[key] = _GIVEN["on demand"][key]
    return True


def varied(config: Json) -> Json:
    config = copy.deepcopy(config)
    text = text_config(config)
    text["swiglu_limit"] = 7.0
    text |= {key: not text[key] for key in RENORMALISES if key in text}
    return config
