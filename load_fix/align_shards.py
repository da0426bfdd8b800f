"""align-shards: give each rank whole groups, then zeros up to what its kernel takes.

vLLM picks a layer's method and kernel from its size, so the size must be settled before the layer
is built, and yet only a built layer shows what it needs. So stock vLLM builds it first. A layer
that fits stays exactly that. Any other is dropped, still empty, and built again at an aligned size.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from moepad.load_fix import misfit
from moepad.load_fix.align_shards_linear import linear_patches
from moepad.load_fix.lora_columns import lora_patches
from moepad.load_fix.own_columns import LAYER, LOADERS, load_own_columns
from moepad.shared import ledger
from moepad.shared.alignment import (
    HIDDEN_TILE,
    TILE,
    Align,
    aligned_width,
    deal,
    pays_for_speed,
    working_ranks,
)
from moepad.shared.fix import Fix, Function, Patch
from moepad.shared.layers import (
    FUSED_MOE,
    has_mxfp4_checkpoint,
    is_dummy_load,
    is_gpt_oss,
    load_format,
    logical_intermediate,
)
from moepad.shared.padding import fits_whole_groups, round_up
from moepad.shared.protocols import MoEConfig, RoutedExperts
from moepad.shared.settings import ALIGN, DISABLE, Settings
from moepad.shared.state import Share, remember, state_of

_ID = "align-shards"
# How vLLM turns a size down. Anything else, such as running out of memory, is not about the size.
_REFUSALS = (ValueError, AssertionError, NotImplementedError)
_TRIAL_WIDTH = 256
"""A multiple of every group and tile."""


class _Plan(NamedTuple):
    reason: str
    group: int
    width: int
    hidden: int


class _Builder:
    """Builds one layer as often as needed, each time from the state in which it came."""

    def __init__(
        self, layer: RoutedExperts, config: MoEConfig, construct: Callable[[], None]
    ) -> None:
        self.layer, self.config, self._construct = layer, config, construct
        self._as_given = [(each, dict(vars(each))) for each in (layer, config)]

    def build(self, plan: _Plan | None = None) -> None:
        for each, attributes in self._as_given:
            vars(each).clear()  # which frees the weights of the last attempt
            vars(each).update(attributes)
        if plan:
            config, logical = self.config, logical_intermediate(self.config)
            share = Share(logical, deal(logical, config.tp_size, config.tp_rank, plan.group))
            remember(config, state_of(config)._replace(share=share, resharded_by=_ID))
            # To vLLM it is a wider checkpoint, in which no column is padding that may be skipped.
            config.intermediate_size, config.hidden_dim = plan.width * config.tp_size, plan.hidden
            config.intermediate_size_per_partition = plan.width
            config.intermediate_size_per_partition_unpadded = plan.width
        self._construct()

    def builds(self, plan: _Plan) -> bool:
        """A trial, without memory."""
        import torch

        try:
            with torch.device("meta"):
                self.build(plan)
        except _REFUSALS:
            return False
        return True


def _has_own_loader(layer: RoutedExperts) -> bool:
    from vllm.model_executor.layers.fused_moe import routed_experts

    return (
        is_gpt_oss(layer.moe_config)
        or type(layer).weight_loader is not routed_experts.RoutedExperts.weight_loader
    )


def _fault(layer: RoutedExperts) -> str:
    """Why the layer, as stock vLLM built it, would not run right; empty if it would."""
    config, state = layer.moe_config, state_of(layer.moe_config)
    logical, ranks, weights = (
        logical_intermediate(config),
        config.tp_size,
        misfit.read_weights(layer),
    )
    if logical % ranks:
        return f"{logical} columns do not divide among {ranks} ranks"
    whole_groups = state.resharded_by or getattr(config, "tp_shard_with_padding", False)
    whole_groups = whole_groups or (is_gpt_oss(config) and has_mxfp4_checkpoint(layer))
    if ranks > 1 and logical % (ranks * weights.group) and not whole_groups:
        room = fits_whole_groups(
            logical, ranks, weights.group, config.intermediate_size_per_partition
        )
        # With room, FP4 is split-quant-group's. With activation ordering, vLLM cuts no scales.
        if not (room and misfit.is_fp4(weights)) and not misfit.orders_activations(layer):
            return f"{logical} columns over {ranks} ranks would split groups of {weights.group}"
    if misfit.misreads_partial_blocks(layer, weights):
        return "vLLM cannot refine FP8 blocks of which the last is partial"
    tile = misfit.missed_tile(layer, weights)
    if tile and (tile.certain or not _has_own_loader(layer)):  # never refuse on a doubt
        width = config.intermediate_size_per_partition
        return f"{tile.kernel} cannot take {config.hidden_dim} by {width}"
    if misfit.misplaces_zero_points(layer):
        return "vLLM would cut the zero points by the TP rank alone, and the weights by DP too"
    return ""


def _plan(builder: _Builder, reason: str) -> _Plan | None:
    """The smallest sizes at which the layer builds and fits its kernel. None if there are none."""
    layer, config = builder.layer, builder.config
    logical, ranks, given = logical_intermediate(config), config.tp_size, config.hidden_dim_unpadded
    for hidden in dict.fromkeys((given, round_up(given, HIDDEN_TILE))):
        if not builder.builds(_Plan(reason, 1, _TRIAL_WIDTH, hidden)):
            continue
        weights = misfit.read_weights(layer)
        if hidden % weights.group and hidden % HIDDEN_TILE:
            continue  # vLLM may build it on finer groups, but then cannot load a partial one
        for tile in (TILE, 2 * TILE):
            width = aligned_width(logical, ranks, weights.group, tile)
            if (
                weights.integers
                and width == weights.group
                and not ledger.is_installed("int4-w13-scales")
            ):
                width *= 2  # or Marlin would misread a single group's scales
            plan = _Plan(reason, weights.group, width, hidden)
            if builder.builds(plan) and not misfit.missed_tile(layer, weights):
                return plan
    return None


def _plan_for_speed(builder: _Builder) -> _Plan | None:
    shard = builder.config.intermediate_size_per_partition
    plan = _plan(builder, f"{ALIGN}=fast, and {shard} columns would run on a slower kernel")
    layer = builder.layer
    if plan and not (
        misfit.is_on_slow_path(layer) or _has_own_loader(layer) or misfit.orders_activations(layer)
    ):
        return plan if pays_for_speed(shard, plan.width) else None
    return None


def _refuse(name: str, config: MoEConfig, plan: _Plan | None, reason: str, obstacle: str) -> str:
    logical = logical_intermediate(config)
    sizes = working_ranks(logical, aligned_width(1, 1, plan.group if plan else 1))
    layouts = f", or make TP x DP x PCP one of {', '.join(map(str, sizes))}" if sizes else ""
    cure = (
        f"Add --enable-expert-parallel{layouts}"
        if config.tp_size > 1
        else "Use another --moe-backend"
    )
    return (
        f"moepad: {_ID}: {name}: {reason}, and its shards cannot be aligned, since {obstacle}. "
        f"{cure}. ({DISABLE}={_ID} turns this check off.)"
    )


def _adopt(layer: RoutedExperts, plan: _Plan) -> None:
    """The fix has taken effect only once its loader has run, so a load that passes it by is
    refused."""
    config, method, name = layer.moe_config, layer.quant_method, layer.layer_name
    share = state_of(config).share
    assert share is not None
    hidden = f", and the hidden size is padded to {plan.hidden}" * (
        plan.hidden != config.hidden_dim_unpadded
    )
    columns = f"columns {share.columns.start} to {share.columns.stop}"
    message = f"{plan.reason}, so this rank holds {columns} in {plan.width}{hidden}"
    process = method.process_weights_after_loading
    # These copy whole tensors, which are random or were saved from a layer like this one.
    loaded = any(word in load_format() for word in ("dummy", "sharded", "tensorizer"))

    def on_load() -> None:
        nonlocal loaded
        loaded = True

    def checked(built: RoutedExperts) -> None:
        if not loaded:
            raise ledger.RefusedError(
                f"moepad: {_ID}: {name} was not loaded through vLLM's MoE loader, so its aligned "
                "shards would be wrong. Add --enable-expert-parallel, or use the default loader."
            )
        process(built)
        ledger.took_effect(_ID, id(config), message)

    load_own_columns(layer, plan.group, on_load)
    method.process_weights_after_loading = checked


def _wrap_layer(original: Function) -> Function:
    def init(
        layer: RoutedExperts,
        layer_name: str,
        params_dtype: object,
        moe_config: MoEConfig,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        construct = functools.partial(
            original, layer, layer_name, params_dtype, moe_config, *args, **kwargs
        )
        builder, refusal = _Builder(layer, moe_config, construct), ""
        try:
            construct()
        except _REFUSALS as error:  # not kept, since its frames would keep the weights alive
            refusal = " ".join(str(error).split())[:160].rstrip(".") or type(error).__name__
        if refusal:
            _mend_refused(builder, f"stock vLLM refuses the size ({refusal})")
        else:
            _mend_built(builder)

    return init


def _planned(builder: _Builder, reason: str) -> tuple[_Plan | None, str]:
    """A plan, and what stands in its way."""
    plan = _plan(builder, reason)
    if plan is None:
        return None, "vLLM builds this layer at no aligned size"
    if _has_own_loader(builder.layer):
        return plan, "the model slices its experts itself"
    return plan, "its weights have activation ordering" * misfit.orders_activations(builder.layer)


def _mend_built(builder: _Builder) -> None:
    layer, config, name = builder.layer, builder.config, builder.layer.layer_name
    if ledger.decide(_ID, misfit.loses_zero_points_under_ep, layer) and not is_dummy_load():
        raise ledger.RefusedError(
            f"moepad: {_ID}: {name}: vLLM's Triton fallback for AWQ and GPTQ would crash on the "
            "zero points while loading. Drop --enable-expert-parallel."
        )
    reason, plan = ledger.decide(_ID, _fault, layer), None
    if reason:
        plan, obstacle = ledger.decide(_ID, _planned, builder, reason) or (
            None,
            "this vLLM is not recognised",
        )
        if obstacle:
            refusal, plan = _refuse(name, config, plan, reason, obstacle), None
            if not is_dummy_load():
                raise ledger.RefusedError(refusal)
            ledger.logger.warning("%s", refusal)
    elif Settings.from_env().align is Align.FAST and ledger.decide(
        _ID, misfit.is_on_slow_path, layer
    ):
        plan = ledger.decide(_ID, _plan_for_speed, builder)
    else:
        return
    builder.build(plan)
    if plan:
        _adopt(layer, plan)


def _mend_refused(builder: _Builder, reason: str) -> None:
    plan, obstacle = ledger.decide(_ID, _planned, builder, reason) or (None, "")
    if plan is None:  # it was not about the size, so vLLM raises its own error again
        builder.build()
        return
    if obstacle:
        raise ledger.RefusedError(
            _refuse(builder.layer.layer_name, builder.config, plan, reason, obstacle)
        )
    builder.build(plan)
    _adopt(builder.layer, plan)


def _wrap_config(original: Function) -> Function:
    """vLLM asserts that the ranks divide the size, before there is a layer to align."""

    def round_to_ranks(config: MoEConfig) -> None:
        logical, ranks = config.intermediate_size, config.tp_size
        if logical % ranks:
            share = Share(logical, deal(logical, ranks, config.tp_rank, 1))
            remember(config, state_of(config)._replace(share=share))
            config.intermediate_size = round_up(logical, ranks)

    def post_init(config: MoEConfig, *args: Any, **kwargs: Any) -> None:
        ledger.decide(_ID, round_to_ranks, config)
        original(config, *args, **kwargs)

    return post_init


FIX = Fix(
    id=_ID,
    symptom="a rank's share does not suit the format or the kernel: `not divisible by weight "
    "quantization block_n`, `Intermediate size padding for w1 and w3`, `Invalid thread config`, "
    "`device_gemm ... does not support`, or wrong text with no error",
    upstream="https://github.com/vllm-project/vllm/issues/54178",
    retirement="vLLM itself shards every format on group boundaries, and pads to every kernel's "
    "tiles",
    patches=(
        *LOADERS,
        Patch(
            LAYER,
            "RoutedExperts.__init__",
            _wrap_layer,
            ("self", "layer_name", "params_dtype", "moe_config"),
        ),
        Patch(f"{FUSED_MOE}.config", "FusedMoEConfig.__post_init__", _wrap_config),
        *linear_patches(_ID),
        *lora_patches(_ID, lambda config: state_of(config).resharded_by == _ID),
    ),
)
