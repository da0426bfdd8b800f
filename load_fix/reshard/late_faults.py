"""Sizes at which vLLM builds a linear layer without a word, and fails later or is wrong."""

import copy
from typing import Any

from moepad.load_fix.reshard.linears import is_row_parallel
from moepad.shared.formats import group_size
from moepad.shared.kernels import CUTLASS_FP8_ROWS, HUMMING_COLUMNS, linear_kernels
from moepad.shared.layers import method_of


def _of_columns(linear: Any, kernels: dict[str, Any]) -> str:
    """Some methods round the number of groups down."""
    own, group = linear.input_size_per_partition, group_size(method_of(linear))
    for name, parameter in linear.named_parameters(recurse=False):
        dim = getattr(parameter, "input_dim", None)
        packed = dim is not None and dim == getattr(parameter, "packed_dim", None)
        step = parameter.packed_factor if packed else group if "scale" in name else 0
        if dim is not None and step and parameter.shape[dim] * step < own:
            return f"{own} columns on a rank are no whole number of groups of {step}"
    on_humming = any(name.startswith("Humming") for name in kernels)
    return (
        f"Humming cannot take {own} columns on a rank"
        if on_humming and own % HUMMING_COLUMNS
        else ""
    )


def _pads_its_scales(kernel: Any) -> bool:
    """Tried on a layer of two rows. Through 0.32, vLLM stops at an assertion."""
    import torch

    layer, (weight, scale, *_) = torch.nn.Module(), kernel.layer_param_names
    for name, shape in ((weight, (CUTLASS_FP8_ROWS, 2)), (scale, (2, 1))):
        layer.register_parameter(name, torch.nn.Parameter(torch.ones(shape, device="cpu"), False))
    try:
        copy.copy(kernel).process_weights_after_loading(layer)
    except Exception as error:
        return "Overwriting existing tensor attribute" not in str(error)
    return True


def _of_rows(linear: Any, kernels: dict[str, Any]) -> str:
    own, scale = linear.output_size_per_partition, getattr(linear, "weight_scale", None)
    kernel = kernels.get("CutlassFP8ScaledMMLinearKernel")
    by_row = scale is not None and scale.numel() == own > len(linear.output_partition_sizes)
    if kernel and by_row and own % CUTLASS_FP8_ROWS and not _pads_its_scales(kernel):
        return f"vLLM cannot pad the scales of {own} rows on a rank for CUTLASS"
    return ""


def late_fault(linear: Any) -> str:
    """Why the kernel would fail, after loading, on the dimension that TP cuts. Empty if there is
    none."""
    fault = _of_columns if is_row_parallel(linear) else _of_rows
    return fault(linear, linear_kernels(method_of(linear)))
