"""gate-up-padding: pad the gate half and the up half of `w13` each on its own."""

import inspect
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any

from moepad.shared import fix_log
from moepad.shared.fix import Fault, Fix, Function, ModelBuild, Patch
from moepad.shared.layers import backend_of, kind_of
from moepad.shared.signs import IN_MOE, Sign

if TYPE_CHECKING:
    from torch import Tensor

_UTILS = "vllm.model_executor.layers.quantization.utils.flashinfer_utils"
_FP4_MOE = "vllm.model_executor.layers.quantization.utils.flashinfer_fp4_moe"
_TRTLLM_ALIGNMENT = 64
_FP8_ALIGNMENT = 16
_FP4_TENSORS, _FP8_TENSORS = ("w13", "w13_scale", "w2", "w2_scale"), ("w13", "w2")
_ALIGNERS = {True: "align_fp4_moe_weights_for_fi", False: "align_moe_weights_for_fi"}
"""By whether they are for FP4."""


def _aligner(fp4: bool) -> Function:
    align: Function = getattr(import_module(_UTILS), _ALIGNERS[fp4])
    return align


def _shifts_up_rows(fp4: bool) -> bool:
    """Whether vLLM's own function has the fault.

    It is given 16 gate rows and 16 up rows, all ones, to pad to 32 each. Done right, the up rows
    then start at row 32. If that row is zero, the padding went to the end instead.
    """
    import torch

    def ones(*shape: int) -> "Tensor":
        return torch.ones(1, *shape, dtype=torch.uint8, device="cpu")

    fp4_tensors = (ones(32, 8), ones(32, 1), ones(16, 8), ones(16, 1))
    tensors = fp4_tensors if fp4 else (ones(32, 16), ones(16, 16))
    named = dict(zip(_FP4_TENSORS if fp4 else _FP8_TENSORS, tensors, strict=True))
    align = inspect.unwrap(_aligner(fp4))
    # Its "Padding intermediate size" line would show these made-up sizes.
    logger = align.__globals__.get("logger", fix_log.logger)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return not align(**named, is_act_and_mul=True, min_alignment=32)[0][0, 32].all()
    finally:
        logger.disabled = was_disabled


def _pair_halves(fp4: bool, padded: "tuple[Tensor, ...]", sources: "tuple[Tensor, ...]") -> None:
    """Move the up rows of each leading tensor in `padded` to the start of its second half."""
    live, allocated = sources[0].shape[1] // 2, padded[0].shape[1] // 2
    if live == allocated or not fix_log.decide(FIX.id, _shifts_up_rows, fp4):
        return
    for target, source in zip(padded, sources, strict=False):
        target[:, live:allocated].zero_()
        target[:, allocated : allocated + live] = source[:, live:]
    fix_log.took_effect(
        FIX.id,
        object(),  # these functions do not see the layer
        f"{'NVFP4' if fp4 else 'FP8'} gate and up rows are each padded from {live} to {allocated}",
    )


def _wrap_fp4(original: Function) -> Function:
    def align(
        w13: "Tensor", w13_scale: "Tensor", w2: "Tensor", w2_scale: "Tensor", is_act_and_mul: bool,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        padded = original(w13, w13_scale, w2, w2_scale, is_act_and_mul, *args, **kwargs)
        if is_act_and_mul:
            _pair_halves(True, padded, (w13, w13_scale))
        return padded

    return align


def _wrap_fp8(original: Function) -> Function:
    def align(w13: "Tensor", w2: "Tensor", is_act_and_mul: bool, *args: Any, **kwargs: Any) -> Any:
        padded = original(w13, w2, is_act_and_mul, *args, **kwargs)
        if is_act_and_mul:
            _pair_halves(False, padded, (w13,))
        return padded

    return align


def _wrap_prepare(original: Function) -> Function:
    """Pads gated NVFP4 to TRT-LLM's 64 first. 0.24 and 0.25 pad to 16, which FlashInfer rejects."""
    signature = inspect.signature(original)

    def prepare(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        if (
            given["backend"].name == "FLASHINFER_TRTLLM"
            and given["is_act_and_mul"]
            and fix_log.decide(FIX.id, _shifts_up_rows, True)
        ):
            tensors = {name: given[name] for name in _FP4_TENSORS}
            padded = _aligner(True)(**tensors, is_act_and_mul=True, min_alignment=_TRTLLM_ALIGNMENT)
            given.update(zip(_FP4_TENSORS, padded, strict=False))
        return original(*call.args, **call.kwargs)

    return prepare


def _faults(build: ModelBuild) -> Iterator[Fault]:
    for layer in build.layers:
        backend, config = backend_of(layer), layer.moe_config
        if not (backend.startswith("FLASHINFER") and config.is_act_and_mul):
            continue
        width = config.intermediate_size_per_partition
        if "MXFP4" in backend or width % _TRTLLM_ALIGNMENT == 0:
            continue
        kind = kind_of(layer)
        fp4 = (kind, backend) == ("nvfp4", "FLASHINFER_TRTLLM")
        if (fp4 or (kind == "fp8" and width % _FP8_ALIGNMENT)) and _shifts_up_rows(fp4):
            detail = f"vLLM pads {width} columns after the up rows, not after each half"
            yield Fault(detail, "Add --enable-expert-parallel, or use another --moe-backend")


FIX = Fix(
    id="gate-up-padding",
    symptom="NVFP4 or per-tensor FP8 experts on FlashInfer write wrong text with no error: "
    "padding has shifted the up rows against the gate rows",
    upstream="https://github.com/vllm-project/vllm/issues/55649",
    retirement="vLLM pads each half of w13 (0.29.0 and later)",
    signs=(Sign("assert M % 128 == 0", after=IN_MOE),),
    faults=_faults,
    patches=(
        Patch(_UTILS, _ALIGNERS[True], _wrap_fp4, (*_FP4_TENSORS, "is_act_and_mul")),
        Patch(_UTILS, _ALIGNERS[False], _wrap_fp8, (*_FP8_TENSORS, "is_act_and_mul")),
        Patch(
            _FP4_MOE,
            "prepare_nvfp4_moe_layer_for_fi_or_cutlass",
            _wrap_prepare,
            ("backend", *_FP4_TENSORS, "is_act_and_mul"),
        ),
    ),
)
