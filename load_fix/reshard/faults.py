"""The faults of a built model that the resharding fixes are for."""

from collections.abc import Iterator
from typing import Any

from moepad.load_fix.reshard import built
from moepad.load_fix.reshard.features import UNPADDED
from moepad.shared import plan
from moepad.shared.fix import Fault, ModelBuild
from moepad.shared.state import state_of

WITH_EP = "Add --enable-expert-parallel"


def of_changed_layers(fix_id: str, build: ModelBuild) -> Iterator[Fault]:
    """Routed experts remember why they were changed."""
    for module in build.model.modules():
        state = state_of(getattr(module, "moe_config", module))
        if state.resharded_by == fix_id and not state.for_speed:
            yield state.fault or Fault("TP does not suit one of its layers", f"Use {UNPADDED}")


def _of_stock_layer(layer: Any) -> tuple[str, Fault] | None:
    """The fault of a layer that no fix has changed, with the fix that it is for."""
    if built.loses_zero_points_under_ep(layer):
        detail = "vLLM's Triton fallback for AWQ and GPTQ would crash on the zero points"
        fault = Fault(detail, "Drop --enable-expert-parallel", "zero-points-under-ep", missed=True)
        return plan.ALIGN_SHARDS, fault
    spec = built.read_layer(layer)
    if found := plan.stock_fault(spec, built.read_built(layer, spec, stock=True)):
        cure = WITH_EP if spec.ranks > 1 else "Use another --moe-backend"
        return found.fix_id, Fault(found.reason, cure, found.finding, missed=True)
    return None


def of_experts(fix_id: str, build: ModelBuild) -> Iterator[Fault]:
    yield from of_changed_layers(fix_id, build)
    for layer in build.layers:
        if state_of(layer.moe_config).resharded_by:
            continue
        try:
            found = _of_stock_layer(layer)
        except Exception:
            # Only quantised experts that the ranks cut can be wrong with no error.
            if layer.quant_config is not None and layer.moe_config.tp_size > 1:
                raise
            continue
        if found and found[0] == fix_id:
            yield found[1]
