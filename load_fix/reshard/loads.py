"""Widens the tensors that reach a resharded layer, and makes sure that none came another way.

A fix has taken effect only once its weights have passed here. Any others must be shown to hold the
same columns, or are refused.
"""

from fractions import Fraction
from typing import TYPE_CHECKING, Any, NoReturn

from moepad.load_fix.reshard import ranks, saved_shards
from moepad.load_fix.reshard.features import server_flags
from moepad.load_fix.reshard.halves import repeated
from moepad.load_fix.reshard.widen import Before, loaders_of, precede_each, preceded, widened
from moepad.shared import fix_log
from moepad.shared.features import load_obstacle
from moepad.shared.formats import Encoding, weight_and_scale
from moepad.shared.layers import (
    engine_setting,
    is_dummy_load,
    live_columns,
    load_format,
    loaded_sizes,
    logical_intermediate,
    matrix_tensors,
)
from moepad.shared.protocols import RoutedExperts
from moepad.shared.state import Axis, remember, state_of

if TYPE_CHECKING:
    from torch import Tensor

_PACKED_WORDS = (1, 2, 4, 8)
_FP6_BYTE = Fraction(4, 3)
"""Four columns lie in three bytes."""


def _precede(layer: RoutedExperts, before: Before) -> None:
    precede_each(layer, dict.fromkeys(loaders_of(layer), before))
    layer.weight_loader = preceded(layer.weight_loader, layer, before)  # some models call this


def refuse(layer: RoutedExperts, message: str) -> None:
    """At once; or, if this start reads no weights for the layer, when the first real ones come."""
    if is_dummy_load() and not load_obstacle(server_flags()):
        fix_log.logger.warning("%s", message)
        remember(layer.moe_config, state_of(layer.moe_config)._replace(fits_stock=True))
    elif not engine_setting("model_config.multimodal_config.mm_encoder_only"):
        raise fix_log.RefusedError(message)

    def refusing(given: dict[str, Any]) -> NoReturn:
        raise fix_log.RefusedError(message)

    _precede(layer, refusing)


def _is_per_expert(parameter: "Tensor") -> bool:
    """A number or two for each expert, which no rank cuts."""
    return parameter.ndim < 2 or (parameter.ndim == 2 and parameter.shape[1] <= 2)


def _widening(layer: RoutedExperts, encoding: Encoding, loaded: set[object]) -> Before:
    """What it returns must not hold the layer."""
    config, (_, hidden_width, width) = layer.moe_config, loaded_sizes(layer)
    logical, size = logical_intermediate(config), config.hidden_dim_unpadded
    inner = Axis(logical, live_columns(config), width, config.tp_size, config.tp_rank)
    hidden, gated = Axis(size, range(size), hidden_width), config.is_act_and_mul
    finer = state_of(config).finer
    steps: tuple[int | Fraction, ...] = (
        *_PACKED_WORDS,
        encoding.group // finer or 1,
        encoding.rows or 1,
    )
    if encoding.values == "fp6":
        steps = (*steps, _FP6_BYTE)
    subject = f"{state_of(config).resharded_by}: {layer.layer_name}"

    def before(given: dict[str, Any]) -> "Tensor | None":
        parameter, name, owner = given["param"], given["weight_name"], given.get("self")
        tensor: Tensor = given["loaded_weight"]
        expert = given["expert_id"]
        if owner and owner._map_global_expert_id_to_local_expert_id(expert) == -1:
            return tensor  # another rank's, which is not even read
        loaded.add((parameter.shape, parameter.dtype))
        if parameter.is_meta and gated and given["shard_id"] != "w2":
            # A layerwise reload only counts here. Gate and up write some entries both, and counted
            # twice, those would have it convert the layer before its last scales have come.
            entry = (name.rpartition(".")[2], expert)
            shared = parameter.ndim == 1 or name.endswith(("weight_shape", "g_idx"))
            if shared and entry not in loaded:
                loaded.add(entry)
                return None
        if _is_per_expert(parameter) or not tensor.ndim:
            return tensor
        rows, columns = (hidden, inner) if given["shard_id"] == "w2" else (inner, hidden)
        matrix = (columns, rows) if encoding.transposed else (rows, columns)
        axes = dict(enumerate(matrix, tensor.ndim - 2))  # after any dimension of experts
        if parameter.ndim == 2 or tensor.ndim == 1:
            axes = {0: columns if "g_idx" in name else rows}
        elif finer > 1:
            along = -2 if encoding.transposed else -1
            if tensor.shape[along] * encoding.group == columns.logical:  # scales or zero points
                tensor = repeated(tensor, along, finer)
        try:
            # A quantisation method's own loader may take another shard than the layer's does.
            return widened(tensor, axes, steps, every_shard=owner is None)
        except ValueError as error:
            raise fix_log.RefusedError(
                f"moepad: {subject} cannot shard {name}: {error}. Add --enable-expert-parallel."
            ) from None

    return before


class _LoadCheck:
    """Runs before vLLM converts the layer's weights for the kernel, on every load and reload."""

    def __init__(self, layer: RoutedExperts, encoding: Encoding, effect: str) -> None:
        self._config, self._encoding, self._effect = layer.moe_config, encoding, effect
        self._fix_id = state_of(self._config).resharded_by
        self._unpadded = self._config.intermediate_size_per_partition_unpadded
        self._format, self._first = load_format(), True
        self._record = saved_shards.read_record() if saved_shards.copies_saved_tensors() else None
        self._process = layer.quant_method.process_weights_after_loading
        self._require_cover = ranks.tell_of_columns(self._config, layer.layer_name)
        # By shape and dtype, which outlast the parameters themselves.
        self.loaded: set[object] = set()
        self._needed = {
            (each.shape, each.dtype)
            for stem in ("w13", "w2")
            for each in weight_and_scale(matrix_tensors(layer, stem))
            if each is not None and not _is_per_expert(each)
        }

    def _has_real_weights(self, layer: RoutedExperts) -> bool:
        subject = f"{self._fix_id}: {layer.layer_name}"
        if self.loaded >= self._needed or (self.loaded and not self._first):
            return True
        if self._record is not None and self._first:
            saved_shards.require_match(layer, self._encoding, self._record)
            return True
        if not self._first:
            fix_log.refuse_weights(
                self._fix_id,
                f"{subject} was processed again, but not loaded through vLLM's MoE loader. "
                "Weights that were sharded elsewhere do not match its columns. Restart the server, "
                "and send them whole, as the checkpoint has them.",
            )
        if self._format != "dummy":
            raise fix_log.RefusedError(
                f"moepad: {subject} was not loaded through vLLM's MoE loader (the load format is "
                f"{self._format or 'unknown'}), so its weights are sharded as stock vLLM would, "
                "which is wrong here. Add --enable-expert-parallel, or use the default loader."
            )
        return False

    def __call__(self, layer: RoutedExperts) -> None:
        # Kimi-K3 overwrites it once the layer is built.
        self._config.intermediate_size_per_partition_unpadded = self._unpadded
        real = self._has_real_weights(layer)
        if self._first:
            self._require_cover()
        self._first = False
        self.loaded.clear()
        self._process(layer)
        if real:
            fix_log.took_effect(self._fix_id, id(self._config), self._effect)


def widen_loads(layer: RoutedExperts, encoding: Encoding, effect: str) -> None:
    """The layer's state must already hold its share."""
    check = _LoadCheck(layer, encoding, effect)
    _precede(layer, _widening(layer, encoding, check.loaded))
    layer.quant_method.process_weights_after_loading = check
