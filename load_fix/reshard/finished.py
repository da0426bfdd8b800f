"""Shows each of vLLM's modules to a fix once it is built, before it is offloaded or recorded."""

from collections.abc import Callable
from functools import cache
from typing import Any

from moepad.shared.formats import is_a


def _is_rebuilt_by(parent: Any, name: str, module: Any) -> bool:
    """vLLM's Transformers backend puts its own layers, one by one, into a model that stands."""
    from torch.nn import Linear

    theirs = type(parent).__module__.startswith("transformers")
    ours = is_a(type(module), "LinearBase") or is_a(type(module), "AttentionLayerBase")
    others = (child for key, child in parent.named_children() if key != name)
    return theirs and ours and not any(isinstance(child, Linear) for child in others)


@cache
def watch(settle: Callable[[Any], None]) -> None:
    """Has `settle` called for each module that is completed from now on. A module is complete when
    its parent takes it in."""
    from torch.nn.modules.module import register_module_module_registration_hook

    def taken_in(parent: Any, name: str, module: Any) -> None:
        if module is not None:
            settle(module)
        old_and_new = (parent._modules.get(name), module)
        replaces_a_linear = all(is_a(type(each), "LinearBase") for each in old_and_new)
        if replaces_a_linear or _is_rebuilt_by(parent, name, module):
            parent._modules[name] = module  # as torch is about to
            settle(parent)

    register_module_module_registration_hook(taken_in)
