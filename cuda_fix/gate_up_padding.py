"""gate-up-padding: pad the gate half and the up half of `w13` each on its own."""

import inspect
import sys
from typing import TYPE_CHECKING, Any

from moepad.shared import fix_log
from moepad.shared.fix import Fix, Function, Patch
from moepad.shared.signs import IN_MOE, Sign

if TYPE_CHECKING:
    from torch import Tensor

_UTILS = "vllm.model_executor.layers.quantization.utils.flashinfer_utils"
_FP4_MOE = "vllm.model_executor.layers.quantization.utils.flashinfer_fp4_moe"
_TRTLLM_ALIGNMENT = 64
_PREPARE = (
    "backend", "layer", "w13", "w13_scale", "w13_scale_2", "a13_scale",
    "w2", "w2_scale", "w2_scale_2", "a2_scale", "is_act_and_mul",
)  # fmt: skip


def _shifts_up_rows(align: Function, fp4: bool) -> bool:
    """Whether vLLM's `align` has the fault.

    It is given 16 gate rows and 16 up rows, all ones, to pad to 32 each. Done right, the up rows
    then start at row 32. If that row is zero, the padding went to the end instead.
    """
    import torch

    def ones(*shape: int) -> "Tensor":
        return torch.ones(1, *shape, dtype=torch.uint8, device="cpu")

    fp4_tensors = (ones(32, 8), ones(32, 1), ones(16, 8), ones(16, 1))
    tensors = fp4_tensors if fp4 else (ones(32, 16), ones(16, 16))
    # Its "Padding intermediate size" line would show these made-up sizes.
    logger = align.__globals__.get("logger", fix_log.logger)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return not align(*tensors, True, 32)[0][0, 32].all()
    finally:
        logger.disabled = was_disabled


def _pair_halves(
    align: Function, fp4: bool, padded: "tuple[Tensor, ...]", sources: "tuple[Tensor, ...]"
) -> None:
    """Move the up rows of each leading tensor in `padded` to the start of its second half."""
    live, allocated = sources[0].shape[1] // 2, padded[0].shape[1] // 2
    if live == allocated or not fix_log.decide(FIX.id, _shifts_up_rows, align, fp4):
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
            _pair_halves(original, True, padded, (w13, w13_scale))
        return padded

    return align


def _wrap_fp8(original: Function) -> Function:
    def align(w13: "Tensor", w2: "Tensor", is_act_and_mul: bool, *args: Any, **kwargs: Any) -> Any:
        padded = original(w13, w2, is_act_and_mul, *args, **kwargs)
        if is_act_and_mul:
            _pair_halves(original, False, padded, (w13,))
        return padded

    return align


def _wrap_prepare(original: Function) -> Function:
    """Pads gated NVFP4 to TRT-LLM's 64 first. 0.24 and 0.25 pad to 16, which FlashInfer rejects."""
    signature = inspect.signature(original)

    def prepare(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        align = sys.modules[_UTILS].align_fp4_moe_weights_for_fi
        if (
            given["backend"].name == "FLASHINFER_TRTLLM"
            and given["is_act_and_mul"]
            and fix_log.decide(FIX.id, _shifts_up_rows, inspect.unwrap(align), True)
        ):
            names = ("w13", "w13_scale", "w2", "w2_scale")
            padded = align(*(given[name] for name in names), True, _TRTLLM_ALIGNMENT)
            given.update(zip(names, padded, strict=False))
        return original(*call.args, **call.kwargs)

    return prepare


FIX = Fix(
    id="gate-up-padding",
    symptom="NVFP4 or per-tensor FP8 experts on FlashInfer write wrong text with no error: "
    "padding has shifted the up rows against the gate rows",
    upstream="https://github.com/vllm-project/vllm/issues/55649",
    retirement="vLLM pads each half of w13 (0.29.0 and later)",
    signs=(Sign("assert M % 128 == 0", after=IN_MOE),),
    patches=(
        Patch(
            _UTILS,
            "align_fp4_moe_weights_for_fi",
            _wrap_fp4,
            ("w13", "w13_scale", "w2", "w2_scale", "is_act_and_mul", "min_alignment"),
        ),
        Patch(
            _UTILS,
            "align_moe_weights_for_fi",
            _wrap_fp8,
            ("w13", "w2", "is_act_and_mul", "min_alignment"),
        ),
        Patch(
            _FP4_MOE,
            "prepare_nvfp4_moe_layer_for_fi_or_cutlass",
            _wrap_prepare,
            _PREPARE,
        ),
    ),
)
