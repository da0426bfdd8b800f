"""Whether the weights that reach a layer are ones that it may take.

A fix that deals the columns anew has taken effect only once its own loader has run. Weights that
came another way must be shown to hold the same columns, or are refused.
"""

import functools
from typing import Any, NoReturn

from moepad.load_fix import saved_shards
from moepad.load_fix.own_columns import load_own_columns
from moepad.shared import fix_log
from moepad.shared.fix import Function
from moepad.shared.layers import (
    copies_saved_tensors,
    discards_language_model,
    is_dummy_load,
    load_format,
)
from moepad.shared.protocols import RoutedExperts
from moepad.shared.state import state_of


def refuse(layer: RoutedExperts, message: str) -> None:
    """At once; or, if this start reads no weights for the layer, when the first real ones come."""
    if is_dummy_load():
        fix_log.logger.warning("%s", message)
    elif not discards_language_model():
        raise fix_log.RefusedError(message)

    def refusing(loader: Function) -> Function:
        @functools.wraps(loader)
        def load(*args: Any, **kwargs: Any) -> NoReturn:
            raise fix_log.RefusedError(message)

        return load

    layer._load_w13, layer._load_w2 = refusing(layer._load_w13), refusing(layer._load_w2)
    for parameter in layer.parameters(recurse=False):
        if hasattr(parameter, "weight_loader"):
            parameter.weight_loader = refusing(parameter.weight_loader)


class Arrival:
    """Watches the loads of one resharded layer."""

    def __init__(self, layer: RoutedExperts, group: int, effect: str) -> None:
        self._config, self._group, self._effect = layer.moe_config, group, effect
        self._fix_id = state_of(self._config).resharded_by
        self._unpadded = self._config.intermediate_size_per_partition_unpadded
        self._format, self._loaded, self._processed = load_format(), False, False
        self._record = saved_shards.read_record() if copies_saved_tensors() else None
        self._process = layer.quant_method.process_weights_after_loading

    def _on_load(self) -> None:
        self._loaded = True

    def _before_processing(self, layer: RoutedExperts) -> None:
        first, self._processed = not self._processed, True
        # Kimi-K3 overwrites it once the layer is built.
        self._config.intermediate_size_per_partition_unpadded = self._unpadded
        if self._loaded:
            return
        subject = f"{self._fix_id}: {layer.layer_name}"
        if self._format == "dummy":
            if not first:
                fix_log.warn_or_refuse(
                    f"{subject} was processed again, but not loaded through vLLM's MoE loader. "
                    "Weights that were sharded elsewhere do not match its columns."
                )
        elif self._record is None:
            raise fix_log.RefusedError(
                f"moepad: {subject} was not loaded through vLLM's MoE loader (the load format is "
                f"{self._format or 'unknown'}), so its weights are sharded as stock vLLM would, "
                "which is wrong here. Add --enable-expert-parallel, or use the default loader."
            )
        else:
            saved_shards.require_match(layer, self._group, self._record)
            self._loaded = True

    def _checked(self, layer: RoutedExperts) -> None:
        self._before_processing(layer)
        self._process(layer)
        if self._loaded:
            fix_log.took_effect(self._fix_id, id(self._config), self._effect)

    def watch(self, layer: RoutedExperts) -> None:
        """The layer's state must already hold its share."""
        load_own_columns(layer, self._group, self._on_load)
        layer.quant_method.process_weights_after_loading = self._checked
