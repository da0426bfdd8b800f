"""Whether a module is an MLP, to which zero columns make no difference. Names play no part."""

from collections.abc import Mapping
from typing import Any

from moepad.load_fix.reshard.linears import is_cut, is_row_parallel
from moepad.load_fix.reshard.widen import is_method_of, loader_of
from moepad.shared.formats import is_a


def _ignores_zeros(activation: Any, halves: int) -> bool:
    """Tried on a few numbers: each output must come from its own column, and zero from zero."""
    import torch

    run = getattr(activation, "forward_native", activation.forward)
    live = torch.linspace(-2, 3, 2 * halves * 6, dtype=torch.float32, device="cpu").view(2, -1, 6)
    try:
        plain, wider = (run(torch.nn.functional.pad(live, (0, n)).flatten(1)) for n in (0, 4))
        return bool(torch.allclose(torch.nn.functional.pad(plain, (0, 4)), wider, atol=1e-5))
    except TypeError:  # it may wrap an activation, to quantise the output for the next layer
        inner = list(activation.children())
        return len(inner) == 1 and _ignores_zeros(inner[0], halves)
    except Exception:  # it is no activation
        return False


def _is_formats(loader: object) -> bool:
    """Whether it is a quantisation method's wrapper around the layer's loader."""
    return getattr(loader, "__module__", "").startswith("vllm.model_executor.layers.quantization")


def why_no_mlp(module: Any, sizes: Mapping[Any, list[int]]) -> str:
    """`sizes` are those that the model asked of each linear layer that is to be padded."""
    downs = [linear for linear in sizes if is_row_parallel(linear)]
    ups = [size for linear in sizes if linear not in downs for size in sizes[linear]]
    if len(downs) != 1 or ups not in (sizes[downs[0]], sizes[downs[0]] * 2):
        return "it is not one of an MLP's projections"
    own = (ups[0], ups[0] // downs[0].tp_size)
    for linear in sizes:
        if getattr(linear, "gather_output", False) or not getattr(
            linear, "input_is_parallel", True
        ):
            return "its ranks exchange the MLP's columns"
        loaders = (loader_of(each) for each in linear.parameters(recurse=False))
        if not all(is_method_of(linear, each) or _is_formats(each) for each in loaders if each):
            return "the model loads it in a way of its own"
    halves = max(map(len, sizes.values()))
    for name, child in module.named_children():
        if child in sizes or (is_a(type(child), "LinearBase") and not is_cut(child)):
            continue
        mixes = any(
            is_cut(each) or is_a(type(each), "AttentionLayerBase") for each in child.modules()
        )
        if shapes := [each.shape for each in child.parameters()]:
            fits = not any(len(shape) == 1 and shape[0] in own for shape in shapes)
        else:
            fits = _ignores_zeros(child, halves)
        if mixes or not fits:
            return f"zeros would change what its {name} computes"
    if any(each.ndim and each.shape[-1] in own for each in module.parameters(recurse=False)):
        return "the MLP has weights of its own for each column"
    return ""
