"""The parameters deeper inside a layer with padded heads, such as the scales of its KV cache.

Those with an entry for each head are widened. Any other must not depend on the heads, and the model
is refused if one does.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from moepad.load_fix.reshard.features import UNPADDED
from moepad.load_fix.reshard.widen import loader_of, precede_each
from moepad.shared import fix_log
from moepad.shared.formats import is_a
from moepad.shared.head_plan import HeadPlan

if TYPE_CHECKING:
    from torch import Tensor


def _refuse(plan: HeadPlan, name: str, evidence: str) -> NoReturn:
    raise fix_log.RefusedError(
        f"moepad: {plan.mixer.fix_id}: {name} {evidence}, so it may follow the heads in a way "
        f"that the plugin does not know. Use {UNPADDED}."
    )


def _for_every_slot(plan: HeadPlan, name: str, given: dict[str, Any]) -> "Tensor":
    """The scales of each rank's slots in turn, from those of the KV heads or the query heads.

    A slot of zeros repeats a real one's: a scale of 0 would make NaN of it, and a scale of 1 could
    be the largest on its rank, which some kernels use for all heads.
    """
    scales: Tensor = given["loaded_weight"].flatten()
    if len(scales) not in (plan.groups, plan.heads):
        _refuse(plan, name, f"has {len(scales)} entries")
    last = plan.groups * plan.parts - 1
    slots = [
        min(held.start + place, held.stop - 1, last)
        for held in map(plan.held, range(plan.ranks))
        for place in range(plan.slots)
    ]
    if len(scales) == plan.groups:
        return scales[[slot // plan.parts for slot in slots]]
    return scales.view(last + 1, -1)[slots].flatten()


def _unchanged(plan: HeadPlan, name: str, given: dict[str, Any]) -> "Tensor":
    tensor: Tensor = given["loaded_weight"]
    if tensor.numel() != given["param"].numel():
        _refuse(plan, name, f"has the shape {tuple(tensor.shape)} in the checkpoint")
    return tensor


def _follow(module: Any, prefix: str, plan: HeadPlan) -> None:
    from vllm.model_executor.model_loader.weight_utils import default_weight_loader

    befores, attends = {}, is_a(type(module), "Attention")
    for own, parameter in module.named_parameters(recurse=False):
        name, before = f"{prefix}.{own}", _unchanged
        if not loader_of(parameter):
            parameter.weight_loader = default_weight_loader
        elif attends and parameter.shape == (plan.slots,):
            before = _for_every_slot
        elif parameter.ndim and loader_of(parameter) is not default_weight_loader:
            _refuse(plan, name, "has a loader of its own")
        befores[own] = functools.partial(before, plan, name)
    precede_each(module, befores)


def _follow_after(create: Callable[[Any], None], prefix: str, plan: HeadPlan, module: Any) -> None:
    create(module)
    _follow(module, prefix, plan)


def follow_heads(layer: Any, prefix: str, plan: HeadPlan, widened: set[Any]) -> None:
    """For the modules inside `layer`, but for its linear layers and those already `widened`."""
    shared = {id(each) for module in widened for each in module.parameters(recurse=False)}
    for name, module in layer.named_modules(prefix=prefix):
        own = [each for each in module.parameters(recurse=False) if id(each) not in shared]
        if not own or is_a(type(module), "LinearBase"):
            continue
        _follow(module, name, plan)
        method = getattr(module, "quant_method", None)
        if is_a(type(method), "BaseKVCacheMethod"):  # a reload has it create the scales anew
            assert method is not None
            method.create_weights = functools.partial(
                _follow_after, method.create_weights, name, plan
            )
