"""align-shards: give each rank whole groups, then zeros up to what its kernel takes.

vLLM picks a layer's method and kernel from its size, so the size must be settled before the layer
is built, and yet only a built layer shows what it needs. So stock vLLM builds it first. A layer
that fits stays exactly that. Any other is dropped, still empty, and built again at an aligned size.
"""

import functools
from typing import Any

from moepad.load_fix import misfit, saved_shards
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
from moepad.load_fix.own_columns import LAYER, LOADERS, load_own_columns
from moepad.shared import ledger
from moepad.shared.alignment import (
    Align,
    aligned_width,
    deal,
    working_ranks,
)
from moepad.shared.fix import Fix, Function, Patch
from moepad.shared.layers import (
    FUSED_MOE,
    is_dummy_load,
    load_format,
    logical_intermediate,
)
from moepad.shared.padding import round_up
from moepad.shared.protocols import MoEConfig, RoutedExperts
from moepad.shared.settings import DISABLE, Settings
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
    """The fix has taken effect only once its loader has run, so a load that passes it by is
    refused."""
    plan = ledger.decide(ID, with_own_width, builder, plan) or plan
    builder.build(plan)
    layer = builder.layer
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
                f"moepad: {ID}: {name} was not loaded through vLLM's MoE loader, so its aligned "
                "shards would be wrong. Add --enable-expert-parallel, or use the default loader."
            )
        process(built)
        ledger.took_effect(ID, id(config), message)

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
    if ledger.decide(ID, misfit.loses_zero_points_under_ep, layer) and not is_dummy_load():
        raise ledger.RefusedError(
            f"moepad: {ID}: {name}: vLLM's Triton fallback for AWQ and GPTQ would crash on the "
            "zero points while loading. Drop --enable-expert-parallel."
        )
    reason, plan = ledger.decide(ID, fault, layer), None
    if reason:
        plan, obstacle = ledger.decide(ID, planned, builder, reason) or (
            None,
            "this vLLM is not recognised",
        )
        if obstacle:
            refusal, plan = _refuse(name, config, plan, reason, obstacle), None
            if not is_dummy_load():
                raise ledger.RefusedError(refusal)
            ledger.logger.warning("%s", refusal)
    elif Settings.from_env().align is Align.FAST and ledger.decide(
        ID, misfit.is_on_slow_path, layer
    ):
        plan = ledger.decide(ID, plan_for_speed, builder)
    else:
        return
    if plan:
        _adopt(builder, plan)
    else:
        builder.build()


def _mend_refused(builder: Builder, reason: str) -> None:
    plan, obstacle = ledger.decide(ID, planned, builder, reason) or (None, "")
    if plan is None:  # it was not about the size, so vLLM raises its own error again
        builder.build()
        return
    if obstacle:
        raise ledger.RefusedError(
            _refuse(builder.layer.layer_name, builder.config, plan, reason, obstacle)
        )
    _adopt(builder, plan)


def _wrap_config(original: Function) -> Function:
    """vLLM asserts that the ranks divide the size, before there is a layer to align."""

    def round_to_ranks(config: MoEConfig) -> None:
        logical, ranks = config.intermediate_size, config.tp_size
        if logical % ranks:
            share = Share(logical, deal(logical, ranks, config.tp_rank, 1))
            remember(config, state_of(config)._replace(share=share))
            config.intermediate_size = round_up(logical, ranks)

    def post_init(config: MoEConfig, *args: Any, **kwargs: Any) -> None:
        ledger.decide(ID, round_to_ranks, config)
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
    patches=(
        *LOADERS,
        saved_shards.SAVE,
        Patch(
            LAYER,
            "RoutedExperts.__init__",
            _wrap_layer,
            ("self", "layer_name", "params_dtype", "moe_config"),
        ),
        Patch(f"{FUSED_MOE}.config", "FusedMoEConfig.__post_init__", _wrap_config),
        *linear_patches(ID),
        *lora_patches(ID, lambda config: state_of(config).resharded_by == ID),
    ),
)
