"""aiter-intermediate-pad: declare no `intermediate_pad` to AITER on non-SITU MXFP4 layers."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from moepad.rocm_fix.declared import (
    declared_pad,
    has_aiter_experts,
    request_pad,
    requested_pad,
    stock_experts,
)
from moepad.rocm_fix.zero_fill import dirty_tensors
from moepad.shared import fix_log
from moepad.shared.aiter_pad import (
    INTERMEDIATE_STEP,
    LayerKind,
    Scheme,
    choose_intermediate_pad,
    hidden_live_rows,
    may_leave_undeclared,
    pad_fault,
)
from moepad.shared.fix import Fault, Fix, Function, ModelBuild, Patch
from moepad.shared.kernels import kernel_of
from moepad.shared.layers import (
    FUSED_MOE,
    TRACK_STREAMED_EXPERTS,
    backend_of,
    is_dummy_load,
    is_gpt_oss,
    layer_padding,
)
from moepad.shared.padding import MXFP4_GROUP, round_up
from moepad.shared.protocols import FusedMoEExperts, MoEConfig, RoutedExperts
from moepad.shared.settings import AITER_SCOPE, Settings
from moepad.shared.signs import Sign
from moepad.shared.state import Reading, ZeroFill, remember, state_of

_CURE = "Use a layout whose experts need no padding, as `moepad check MODEL --gpus N` lists"
_DECLARES_A_PAD = Fault("vLLM declares a pad to AITER", _CURE, certain=False)


def _is_for_the_fix(layer: Any) -> bool:
    """Whether it is non-SITU MXFP4 on AITER's fused MoE, or on an AITER kernel that is new."""
    backend = backend_of(layer)
    if not backend.startswith("AITER_MXFP4"):
        return False
    kernel = kernel_of(layer.quant_method, backend)
    takes_pads = kernel.name == "AITER" or not kernel.known
    return takes_pads and layer.moe_config.activation.name != "SITU"


def _kind(experts: FusedMoEExperts) -> LayerKind:
    quant = experts.quant_config
    scheme = Scheme.OTHER
    if quant.use_mxfp4_w4a16:
        scheme = Scheme.W4A16
    elif quant.use_mxfp4_w4a4:
        scheme = Scheme.W4A4
    return LayerKind(
        scheme, quant.w1_bias is not None, experts.moe_config.activation.name == "SITU"
    )


def _lower_pad(experts: FusedMoEExperts, request: int, limit: int) -> int:
    """Request the largest pad that, once vLLM has rounded and doubled it, is within `limit`."""
    for pad in (*range(min(request, limit), 0, -INTERMEDIATE_STEP), 0):
        request_pad(experts, pad)
        if (declared := declared_pad(experts)) <= limit:
            return declared
    raise LookupError(f"vLLM declares a pad of {declared} even when asked for 0")


def _report_zero_fill(found: ZeroFill) -> None:
    name, dirty = found.layer_name, found.dirty
    if found.extent is None or not found.extent.pad:  # it was not read, or there is none
        return
    if found.reading is Reading.DUMMY:
        fix_log.note_zero_fill(name, "dummy")
        return
    fix_log.note_zero_fill(name, f"dirty: {', '.join(dirty)}" if dirty else "clean")
    if dirty:
        fix_log.refuse_weights(
            FIX.id,
            f"{name}: the intermediate padding of {', '.join(dirty)} is not clean, and "
            "AITER computes those columns, so the output would be wrong or NaN. "
            "Whatever loaded these weights must leave their padding zero, as vLLM's default loader "
            "does, and as a reload does while reload-padding is on.",
        )


def _leave_finding(config: MoEConfig, finding: ZeroFill | None) -> None:
    remember(config, state_of(config)._replace(zero_fill=finding))


def _take_finding(experts: FusedMoEExperts) -> ZeroFill | None:
    finding = state_of(experts.moe_config).zero_fill
    _leave_finding(experts.moe_config, None)
    return finding


def _stock_request(config: MoEConfig) -> int:
    """After a first load the config holds our pad, so stock's comes from the layer's state."""
    remembered = state_of(config).stock_pad
    return requested_pad(config) if remembered is None else remembered


def _droppable_request(experts: FusedMoEExperts) -> int:
    """The pad that stock vLLM asks for, or 0 if this kind of layer must keep it."""
    if not may_leave_undeclared(_kind(experts))[0]:
        return 0
    config = experts.moe_config
    request = _stock_request(config)
    remember(config, state_of(config)._replace(stock_pad=request))
    return request


def _mend(experts: FusedMoEExperts, request: int, finding: ZeroFill | None) -> None:
    config, kind = experts.moe_config, _kind(experts)
    scope = Settings.from_env().aiter_scope
    try:
        extent = (finding and finding.extent) or layer_padding(config).intermediate
        request_pad(experts, request)
        stock = declared_pad(experts)
        wanted = choose_intermediate_pad(kind, extent, stock, scope).pad
        pad = _lower_pad(experts, request, wanted) if wanted < stock or not wanted else stock
    except Exception as error:
        problem = f"it cannot follow the pad through AiterExperts ({error!r})"
        fix_log.unrecognised(FIX.id, problem, _DECLARES_A_PAD)
        return
    if pad == stock:
        if finding and not pad:
            _report_zero_fill(finding)
        return
    if finding and finding.reading is Reading.FAILED:
        problem = f"it cannot read the padding that AITER would compute ({finding.problem})"
        fix_log.unrecognised(FIX.id, problem, _DECLARES_A_PAD)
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
    def init(experts: FusedMoEExperts, *args: Any, **kwargs: Any) -> None:
        original(experts, *args, **kwargs)
        finding = fix_log.decide(FIX.id, _take_finding, experts)
        if request := fix_log.decide(FIX.id, _droppable_request, experts):
            _mend(experts, request, finding)
        elif finding:  # vLLM itself declares no pad, so AITER computes the padding here too
            _report_zero_fill(finding)

    return init


def _read_padding(layer: RoutedExperts, tensors: dict[str, Any]) -> ZeroFill:
    config = layer.moe_config
    name, extent = layer.layer_name, layer_padding(config, layer).intermediate
    first = not state_of(config).converted  # the load format stays `dummy` when real weights come
    remember(config, state_of(config)._replace(converted=True))
    if first and is_dummy_load():
        return ZeroFill(Reading.DUMMY, name, extent)
    # A vLLM that shards by whole groups gives a rank up to that many live columns.
    beyond = replace(
        extent, live=min(round_up(extent.live, MXFP4_GROUP), extent.allocated, extent.logical)
    )
    dirty = dirty_tensors(tensors, beyond, interleaved=is_gpt_oss(config))
    return ZeroFill(Reading.READ, name, extent, tuple(dirty))


def _wrap_convert(original: Function) -> Function:
    """The shuffle comes before the experts exist, so the finding waits on the config for them."""
    signature = inspect.signature(original)

    def convert(layer: RoutedExperts, *args: Any, **kwargs: Any) -> Any:
        if fix_log.decide(FIX.id, _is_for_the_fix, layer):
            try:
                finding = _read_padding(layer, signature.bind(layer, *args, **kwargs).arguments)
            except Exception as error:
                finding = ZeroFill(Reading.FAILED, problem=repr(error))
            _leave_finding(layer.moe_config, finding)
        return original(layer, *args, **kwargs)

    return convert


def _faults(build: ModelBuild) -> Iterator[Fault]:
    for layer in filter(_is_for_the_fix, build.layers):
        if _stock_request(layer.moe_config) <= 0:
            continue
        try:
            experts = stock_experts(layer)
            extent = layer_padding(layer.moe_config, layer).intermediate
            found = pad_fault(_kind(experts), extent, declared_pad(experts))
        except Exception:
            fix_log.logger.debug("moepad: the pad cannot be measured yet", exc_info=True)
            yield _DECLARES_A_PAD._replace(missed=not has_aiter_experts(layer))
            continue
        if found:
            yield Fault(found[1], _CURE, certain=found[0])


_ORACLE = f"{FUSED_MOE}.oracle.mxfp4"
_CONVERT = ("layer", "w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale", "w13_bias")

FIX = Fix(
    id="aiter-intermediate-pad",
    symptom="MXFP4 experts on AITER (gfx950) now and then write NaN or garbage at decode sizes; "
    "under EP or TP1 the declared pad can also hide live rows",
    upstream="https://github.com/ROCm/aiter/issues/6565",
    retirement="vLLM declares 0 on every non-SITU MXFP4 layer, or the pinned AITER is shown "
    "clean with the pad declared and vLLM's pad covers no live row",
    faults=_faults,
    signs=(Sign("RefusedError: moepad: ", "the intermediate padding of .* is not clean"),),
    patches=(
        Patch(f"{FUSED_MOE}.experts.rocm_aiter_moe", "AiterExperts.__init__", _wrap_init),
        Patch(_ORACLE, "convert_weight_to_mxfp4_moe_kernel_format", _wrap_convert, _CONVERT),
        Patch(
            _ORACLE, "convert_gpt_oss_weight_to_mxfp4_moe_kernel_format", _wrap_convert, _CONVERT
        ),
        TRACK_STREAMED_EXPERTS,
    ),
)
