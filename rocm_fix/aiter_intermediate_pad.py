"""aiter-intermediate-pad: declare no `intermediate_pad` to AITER on non-SITU MXFP4 layers."""

import inspect
from typing import Any

from moepad.rocm_fix.declared import declared_pad, request_pad, requested_pad
from moepad.rocm_fix.zero_fill import dirty_tensors
from moepad.shared import ledger
from moepad.shared.aiter_pad import (
    INTERMEDIATE_STEP,
    LayerKind,
    Scheme,
    choose_intermediate_pad,
    hidden_live_rows,
    may_leave_undeclared,
)
from moepad.shared.fix import Fix, Function, Patch
from moepad.shared.layers import (
    FUSED_MOE,
    TRACK_STREAMED_EXPERTS,
    is_dummy_load,
    is_gpt_oss,
    layer_padding,
    loaded_config,
)
from moepad.shared.settings import AITER_SCOPE, Settings

_BACKENDS = ("AITER_MXFP4_BF16", "AITER_MXFP4_MXFP4")
# Kept on the layer's config, which outlives the experts that each reload builds anew.
_STOCK_REQUEST = "_moepad_stock_pad"
_FINDING = "_moepad_zero_fill"


def _kind(experts: Any) -> LayerKind:
    quant = experts.quant_config
    scheme = Scheme.OTHER
    if quant.use_mxfp4_w4a16:
        scheme = Scheme.W4A16
    elif quant.use_mxfp4_w4a4:
        scheme = Scheme.W4A4
    return LayerKind(
        scheme, quant.w1_bias is not None, experts.moe_config.activation.name == "SITU"
    )


def _lower_pad(experts: Any, request: int, limit: int) -> int:
    """Ask for less and less until what vLLM makes of it is within `limit`."""
    for pad in (*range(min(request, limit), 0, -INTERMEDIATE_STEP), 0):
        request_pad(experts, pad)
        if (declared := declared_pad(experts)) <= limit:
            return declared
    raise LookupError(f"vLLM declares a pad of {declared} even when asked for 0")


def _report_zero_fill(name: str, dirty: list[str] | None) -> None:
    if dirty is None:
        ledger.zero_fill[name] = "dummy"
        return
    ledger.zero_fill[name] = f"dirty: {', '.join(dirty)}" if dirty else "clean"
    if dirty:
        ledger.warn_or_refuse(
            f"{name}: the intermediate padding of {', '.join(dirty)} is not clean, and "
            f"{FIX.id} has AITER compute those columns, so the output may be wrong or NaN. "
            "Whatever loaded these weights must leave their padding zero."
        )


def _droppable_request(experts: Any) -> int:
    """The pad that stock vLLM asks for, or 0 if this kind of layer must keep it."""
    if not may_leave_undeclared(_kind(experts))[0]:
        return 0
    config = experts.moe_config
    request: int = vars(config).setdefault(_STOCK_REQUEST, requested_pad(config))
    return request


def _mend(experts: Any, request: int) -> None:
    config, kind = experts.moe_config, _kind(experts)
    finding = vars(config).pop(_FINDING, ())
    if finding is None:  # the zero-fill could not be checked
        request_pad(experts, request)
        return
    scope = Settings.from_env().aiter_scope
    try:
        extent = layer_padding(config).intermediate
        request_pad(experts, request)
        stock = declared_pad(experts)
        wanted = choose_intermediate_pad(kind, extent, stock, scope).pad
        pad = _lower_pad(experts, request, wanted) if wanted < stock or not wanted else stock
    except Exception as error:  # whatever an unknown vLLM raises, it must not stop the load
        request_pad(experts, request)
        ledger.unrecognised(FIX.id, f"cannot follow the pad through AiterExperts ({error!r})")
        return
    if pad == stock:
        return
    if finding:
        _report_zero_fill(*finding)
    hidden = hidden_live_rows(stock, extent)
    ledger.took_effect(
        FIX.id,
        id(config),
        f"{kind.scheme.value} experts ({extent.live} live of {extent.allocated} columns) declare "
        f"intermediate_pad={pad}, not {stock}: AITER computes {stock - pad} extra columns"
        + (f", {hidden} of them live" if hidden else "")
        + f". {AITER_SCOPE}=bias-free limits declaring 0 to W4A16 layers without bias.",
    )


def _wrap_init(original: Function) -> Function:
    def init(experts: Any, *args: Any, **kwargs: Any) -> None:
        original(experts, *args, **kwargs)
        if request := ledger.decide(FIX.id, _droppable_request, experts):
            _mend(experts, request)

    return init


def _check_zero_fill(given: dict[str, Any]) -> None:
    """Leaves the layer's name and dirty tensors on its config, or None if that fails."""
    layer = given["layer"]
    if given["mxfp4_backend"].name not in _BACKENDS or layer.moe_config.activation.name == "SITU":
        return
    config = layer.moe_config
    if not vars(config).get(_STOCK_REQUEST, requested_pad(config)):
        return
    setattr(config, _FINDING, None)
    extent = layer_padding(loaded_config(layer)).intermediate
    dirty = None
    if not is_dummy_load():
        dirty = dirty_tensors(given, extent, interleaved=is_gpt_oss(config))
    setattr(config, _FINDING, (layer.layer_name, dirty))


def _wrap_convert(original: Function) -> Function:
    """The shuffle comes before the experts exist, so the finding waits on the config for them."""
    signature = inspect.signature(original)

    def convert(*args: Any, **kwargs: Any) -> Any:
        ledger.decide(FIX.id, _check_zero_fill, signature.bind(*args, **kwargs).arguments)
        return original(*args, **kwargs)

    return convert


_ORACLE = f"{FUSED_MOE}.oracle.mxfp4"
_CONVERT = (
    "mxfp4_backend", "layer", "w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale",
    "w13_bias",
)  # fmt: skip

FIX = Fix(
    id="aiter-intermediate-pad",
    symptom="MXFP4 experts on AITER (gfx950) now and then write NaN or garbage at decode sizes; "
    "under EP or TP1 the declared pad can also hide live rows",
    upstream="https://github.com/ROCm/aiter/issues/6565",
    retirement="vLLM declares 0 on every non-SITU MXFP4 layer, or the pinned AITER is shown "
    "clean with the pad declared and vLLM's pad covers no live row",
    patches=(
        Patch(f"{FUSED_MOE}.experts.rocm_aiter_moe", "AiterExperts.__init__", _wrap_init),
        Patch(_ORACLE, "convert_weight_to_mxfp4_moe_kernel_format", _wrap_convert, _CONVERT),
        Patch(
            _ORACLE, "convert_gpt_oss_weight_to_mxfp4_moe_kernel_format", _wrap_convert, _CONVERT
        ),
        TRACK_STREAMED_EXPERTS,
    ),
)
