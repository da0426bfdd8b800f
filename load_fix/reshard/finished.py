"""Shows each of vLLM's modules to a fix once it is built, before it is offloaded or recorded."""

from collections.abc import Callable
from functools import cache
from typing import Any

UTILS = "vllm.model_executor.model_loader.utils"


@cache
def watch(settle: Callable[[Any], None]) -> None:
    """From now on. A module is complete when its parent takes it in."""
    from torch.nn.modules.module import register_module_module_registration_hook

    def taken_in(parent: object, name: str, module: Any) -> None:
        if module is not None:
            settle(module)

    register_module_module_registration_hook(taken_in)
