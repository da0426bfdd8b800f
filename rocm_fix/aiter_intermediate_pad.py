"""aiter-intermediate-pad: declare no `intermediate_pad` to AITER on non-SITU MXFP4 layers."""

import inspect
from typing import Any

from moepad.rocm_fix.declared import declared_pad, request_pad, requested_pad
from moepad.rocm_fix.zero_fill import dirty_tensors
from moepad.shared import fix_log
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
)
from moepad.shared.protocols import Experts, MoEConfig, RoutedExperts
from moepad.shared.settings import AITER_SCOPE, Settings
from moepad.shared.state import Reading, ZeroFill, remember, state_of

_BACKENDS = ("AITER_MXFP4_BF16", "AITER_MXFP4_MXFP4")


def _kind(experts: Experts) -> LayerKind:
    quant = experts.quant_config
    scheme = Scheme.OTHER
    if quant.use_mxfp4_w4a16:
        scheme = Scheme.W4A16
    elif quant.use_mxfp4_w4a4:
        scheme = Scheme.W4A4
    return LayerKind(
        scheme, quant.w1_bias is not None, experts.moe_config.activation.name == "SITU"
    )


def _lower_pad(experts: Experts, request: int, limit: int) -> int:
    """Request the largest pad that, once vLLM has rounded and doubled it, is within `limit`."""
    for pad in (*range(min(request, limit), 0, -INTERMEDIATE_STEP), 0):
        request_pad(experts, pad)
        if (declared := declared_pad(experts)) <= limit:
            return declared
    raise LookupError(f"vLLM declares a pad of {declared} even when asked for 0")


def _report_zero_fill(found: ZeroFill) -> None:
    name, dirty = found.layer_name, found.dirty
    if found.reading is Reading.DUMMY:
        fix_log.note_zero_fill(name, "dummy")
        return
    fix_log.note_zero_fill(name, f"dirty: {', '.join(dirty)}" if dirty else "clean")
    if dirty:
        fix_log.warn_or_refuse(
            f"{name}: the intermediate padding of {', '.join(dirty)} is not clean, and "
            f"{FIX.id} has AITER compute those columns, so the output may be wrong or NaN. "
            "Whatever loaded these weights must leave their padding zero."
        )


def _leave_finding(config: MoEConfig, finding: ZeroFill | None) -> None:
    remember(config, state_of(config)._replace(zero_fill=finding))


def _stock_request(config: MoEConfig) -> int:
    """After a first load the config holds our pad, so stock's comes from the layer's state."""
    remembered = state_of(config).stock_pad
    return requested_pad(config) if remembered is None else remembered


def _droppable_request(experts: Experts) -> int:
    """The pad that stock vLLM asks for, or 0 if this kind of layer must keep it."""
    if not may_leave_undeclared(_kind(experts))[0]:
        return 0
    config = experts.moe_config
    request = _stock_request(config)
    remember(config, state_of(config)._replace(stock_pad=request))
    return request


def _mend(experts: Experts, request: int) -> None:
    config, kind = experts.moe_config, _kind(experts)
    finding = state_of(config).zero_fill
    _leave_finding(config, None)
    if finding and finding.reading is Reading.FAILED:
        request_pad(experts, request)
        return
    scope = Settings.from_env().aiter_scope
    try:
        extent = (finding and finding.extent) or layer_padding(config).intermediate
        request_pad(experts, request)
        stock = declared_pad(experts)
        wanted = choose_intermediate_pad(kind, extent, stock, scope).pad
        pad = _lower_pad(experts, request, wanted) if wanted < stock or not wanted else stock
    except Exception as error:  # whatever an unknown vLLM raises, it must not stop the load
        request_pad(experts, request)
        fix_log.unrecognised(FIX.id, f"cannot follow the pad through AiterExperts ({error!r})")
        return
    if pad == stock:
        return
    if finding:
        _report_zero_fill(finding)
    hidden = hidden_live_rows(stock, extent)
    fix_log.took_effect(
        FIX.id,
        id(config),
        f"{kind.scheme.value} experts ({extent.live} live of {extent.allocated} columns) declare "
        f"intermediate_pad={pad}, not {stock}: AITER computes {stock - pad} extra columns"
        + (f", {hidden} of them live" if hidden else "")
        + f". {AITER_SCOPE}=bias-free limits declaring 0 to W4A16 layers without bias.",
    )


def _wrap_init(original: Function) -> Function:
    def init(experts: Experts, *args: Any, **kwargs: Any) -> None:
        original(experts, *args, **kwargs)
        if request := fix_log.decide(FIX.id, _droppable_request, experts):
            _mend(experts, request)

    return init


def _check_zero_fill(given: dict[str, Any]) -> None:
    """Reads the padding of the tensors that are about to be shuffled for AITER."""
    layer: RoutedExperts = given["layer"]
    if given["mxfp4_backend"].name not in _BACKENDS or layer.moe_config.activation.name == "SITU":
        return
    config = layer.moe_config
    if not _stock_request(config):
        return
    _leave_finding(config, ZeroFill(Reading.FAILED))  # stands if anything below raises
    name, extent = layer.layer_name, layer_padding(config, layer).intermediate
    first = not state_of(config).converted  # the load format stays `dummy` when real weights come
    remember(config, state_of(config)._replace(converted=True))
    if first and is_dummy_load():
        _leave_finding(config, ZeroFill(Reading.DUMMY, name, extent))
    else:
        dirty = dirty_tensors(given, extent, interleaved=is_gpt_oss(config))
        _leave_finding(config, ZeroFill(Reading.READ, name, extent, tuple(dirty)))


def _wrap_convert(original: Function) -> Function:
    """The shuffle comes before the experts exist, so the finding waits on the config for them."""
    signature = inspect.signature(original)

    def convert(*args: Any, **kwargs: Any) -> Any:
        fix_log.decide(FIX.id, _check_zero_fill, signature.bind(*args, **kwargs).arguments)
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
