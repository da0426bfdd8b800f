"""align-shards: give each rank whole groups, then zeros up to what its kernel takes.

vLLM picks a layer's method and kernel from its size, so the size must be settled before the layer
is built, and yet only a built layer shows what it needs. So stock vLLM builds it first. A layer
that fits stays exactly that. Any other is dropped, still empty, and built again at an aligned size.
"""

import functools
from typing import Any

from moepad.load_fix import arrival, misfit, saved_shards
from moepad.load_fix.align_shards_linear import linear_patches
from moepad.load_fix.align_shards_plan import (
    ID,
    REFUSALS,
    Builder,
    Plan,
    fault,
    plan_for_speed,
    planned,
    with_own_width,
)
from moepad.load_fix.lora_columns import lora_patches
from moepad.load_fix.own_columns import LAYER, LOADERS
from moepad.shared import fix_log
from moepad.shared.alignment import (
    Align,
    aligned_width,
    deal,
    working_ranks,
)
from moepad.shared.fix import Fix, Function, Patch
from moepad.shared.layers import (
    FUSED_MOE,
    TRACK_WIDENED_EXPERTS,
    logical_intermediate,
)
from moepad.shared.padding import round_up
from moepad.shared.protocols import MoEConfig, RoutedExperts
from moepad.shared.settings import DISABLE, Settings
from moepad.shared.signs import IN_MOE, Sign
from moepad.shared.state import Share, remember, state_of


def _refuse(name: str, config: MoEConfig, plan: Plan | None, reason: str, obstacle: str) -> str:
    logical = logical_intermediate(config)
    sizes = working_ranks(logical, aligned_width(1, 1, plan.group if plan else 1))
    layouts = f", or make TP x DP x PCP one of {', '.join(map(str, sizes))}" if sizes else ""
    cure = (
        f"Add --enable-expert-parallel{layouts}"
        if config.tp_size > 1
        else "Use another --moe-backend"
    )
    return (
        f"moepad: {ID}: {name}: {reason}, and its shards cannot be aligned, since {obstacle}. "
        f"{cure}. ({DISABLE}={ID} turns this check off.)"
    )


def _adopt(builder: Builder, plan: Plan) -> None:
    plan = fix_log.decide(ID, with_own_width, builder, plan) or plan
    builder.build(plan)
    layer = builder.layer
    config = layer.moe_config
    share = state_of(config).share
    assert share is not None
    hidden = f", and the hidden size is padded to {plan.hidden}" * (
        plan.hidden != config.hidden_dim_unpadded
    )
    columns = f"columns {share.columns.start} to {share.columns.stop}"
    message = f"{plan.reason}, so this rank holds {columns} in {plan.width}{hidden}"
    arrival.Arrival(layer, plan.group, message).watch(layer)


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
        builder, refusal = Builder(layer, moe_config, construct), ""
        try:
            construct()
        except REFUSALS as error:  # not kept, since its frames would keep the weights alive
            refusal = " ".join(str(error).split())[:160].rstrip(".") or type(error).__name__
        if refusal:
            _mend_refused(builder, f"stock vLLM refuses the size ({refusal})")
        else:
            _mend_built(builder)

    return init


def _mend_built(builder: Builder) -> None:
    layer, config, name = builder.layer, builder.config, builder.layer.layer_name
    if fix_log.decide(ID, misfit.loses_zero_points_under_ep, layer):
        arrival.refuse(
            layer,
            f"moepad: {ID}: {name}: vLLM's Triton fallback for AWQ and GPTQ would crash on the "
            "zero points while loading. Drop --enable-expert-parallel.",
        )
        return
    reason, plan = fix_log.decide(ID, fault, layer), None
    if reason:
        plan, obstacle = fix_log.decide(ID, planned, builder, reason) or (
            None,
            "this vLLM is not recognised",
        )
        if obstacle:
            builder.build()
            arrival.refuse(layer, _refuse(name, config, plan, reason, obstacle))
            return
    elif Settings.from_env().align is Align.FAST and fix_log.decide(
        ID, misfit.is_on_slow_path, layer
    ):
        plan = fix_log.decide(ID, plan_for_speed, builder)
    else:
        return
    if plan:
        _adopt(builder, plan)
    else:
        builder.build()


def _mend_refused(builder: Builder, reason: str) -> None:
    plan, obstacle = fix_log.decide(ID, planned, builder, reason) or (None, "")
    if plan is None:  # it was not about the size, so vLLM raises its own error again
        builder.build()
        return
    if obstacle:
        raise fix_log.RefusedError(
            _refuse(builder.layer.layer_name, builder.config, plan, reason, obstacle)
        )
    _adopt(builder, plan)


def _wrap_config(original: Function) -> Function:
    """vLLM asserts that the ranks divide the size, before there is a layer to align."""

    def round_to_ranks(config: MoEConfig) -> None:
        asked, ranks = config.intermediate_size, config.tp_size
        if asked % ranks:
            logical = state_of(config).checkpoint_size or asked
            share = Share(logical, deal(logical, ranks, config.tp_rank, 1))
            remember(config, state_of(config)._replace(share=share))
            config.intermediate_size = round_up(asked, ranks)

    def post_init(config: MoEConfig, *args: Any, **kwargs: Any) -> None:
        fix_log.decide(ID, round_to_ranks, config)
        original(config, *args, **kwargs)

    return post_init


FIX = Fix(
    id=ID,
    symptom="a rank's share does not suit the format or the kernel: `not divisible by weight "
    "quantization block_n`, `Intermediate size padding for w1 and w3`, `Invalid thread config`, "
    "`device_gemm ... does not support`, or wrong text with no error",
    upstream="https://github.com/vllm-project/vllm/issues/54178",
    retirement="vLLM itself shards every format on group boundaries, and pads to every kernel's "
    "tiles",
    signs=(
        Sign("assert self.intermediate_size % tp_size", after=IN_MOE),
        Sign("assert group_size >= 32", after=IN_MOE),
        Sign("MoE requires intermediate_size_per_partition divisible by"),
        Sign("WNA16 MoE with static group scales requires"),
        Sign("Marlin not supported for this layer", "WNA16 MoE backend"),
        Sign("Block-aligned FP8 TP sharding requires"),
        Sign("must match the size of tensor b", after=r"in _load_(w13|w2|model_weight_or_group)"),
        Sign("RefusedError: moepad: align-shards: "),
    ),
    patches=(
        *LOADERS,
        *saved_shards.PATCHES,
        Patch(
            LAYER,
            "RoutedExperts.__init__",
            _wrap_layer,
            ("self", "layer_name", "params_dtype", "moe_config"),
        ),
        Patch(f"{FUSED_MOE}.config", "FusedMoEConfig.__post_init__", _wrap_config),
        TRACK_WIDENED_EXPERTS,  # after it, so that it runs first
        *linear_patches(ID),
        *lora_patches(ID, lambda config: state_of(config).resharded_by == ID),
    ),
)
