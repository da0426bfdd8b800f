"""lora-reload: give new weights to a MoE model as it was before LoRA wrapped its layers.

A wrapped layer's parameters have `base_layer` in their names. A model's loader then takes experts
only under such names, and passes over those of a checkpoint with no error.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest import mock

from moepad.shared import fix_log
from moepad.shared.fix import Fault, Fix, Function, ModelBuild, Patch
from moepad.shared.formats import is_a
from moepad.shared.layers import routed_layers

if TYPE_CHECKING:
    from torch import Tensor

_ID = "lora-reload"
_PREFIX = "lora_base_layer_prefix"
"""What a layer of experts expects in its weights' names, in some releases."""


@contextmanager
def _unwrapped(model: Any) -> Iterator[None]:
    places = [
        (parent._modules, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if is_a(type(child), "BaseLayerWithLoRA")
    ]
    with ExitStack() as restore:
        for children, name, wrapper in places:
            restore.callback(children.__setitem__, name, wrapper)
            children[name] = wrapper.base_layer
        for layer in (each for each in routed_layers(model) if hasattr(each, _PREFIX)):
            restore.enter_context(mock.patch.object(layer, _PREFIX, ""))
        yield


def _load_weights(
    model: Any, original: Function, weights: Iterable[tuple[str, "Tensor"]], *args: Any, **more: Any
) -> Any:
    """Trainers that know of the wrappers name their weights after them, so both names are taken."""
    plain = ((name.replace(".base_layer.", "."), tensor) for name, tensor in weights)
    with _unwrapped(model):
        loaded = original(plain, *args, **more)
    fix_log.took_effect(_ID, id(model), "new weights reach the layers that LoRA has wrapped")
    return loaded


def _wrap_init(original: Function) -> Function:
    def init(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        has_experts = any(True for _ in routed_layers(model))
        original(manager, model, *args, **kwargs)
        if has_experts:
            model.load_weights = partial(_load_weights, model, model.load_weights)

    return init


def _faults(build: ModelBuild) -> Iterator[Fault]:
    if build.config.lora_config and build.layers:
        detail = "with --enable-lora, a reload leaves the experts as they were"
        yield Fault(
            detail, "Restart the server with the new weights", certain=False, on_reload=True
        )


FIX = Fix(
    id=_ID,
    symptom="with `--enable-lora`, a MoE model keeps its old experts after a reload or a weight "
    "update, with only the warning `Failed to load weights`; or the reload stops with a `KeyError`",
    upstream="https://github.com/vllm-project/vllm/blob/main/vllm/model_executor/layers/fused_moe/"
    "routed_experts.py",
    retirement="every model takes a checkpoint's names for experts that LoRA has wrapped",
    faults=_faults,
    patches=(
        Patch(
            "vllm.lora.model_manager", "LoRAModelManager.__init__", _wrap_init, ("self", "model")
        ),
    ),
)
