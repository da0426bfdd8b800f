"""Reads what the planner needs off a layer that vLLM has built."""

import copy
import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from moepad.load_fix.reshard.features import server_flags
from moepad.load_fix.reshard.widen import is_method_of, loaders_of
from moepad.shared import formats
from moepad.shared.features import load_obstacle
from moepad.shared.formats import by_class, is_a, orders_activations
from moepad.shared.kernels import Kernel, kernel_of
from moepad.shared.layers import (
    FUSED_MOE,
    backend_of,
    encoding_of,
    engine_setting,
    has_mxfp4_checkpoint,
    is_gpt_oss,
    loaded_sizes,
    logical_intermediate,
)
from moepad.shared.padding import round_up
from moepad.shared.plan import OWN_LOADER, Built, Layer, Sizes
from moepad.shared.protocols import RoutedExperts

if TYPE_CHECKING:
    from torch import Tensor

_UTILS = "vllm.model_executor.layers.quantization.utils"
# The helper that came with vLLM's padding of a kernel's copy of gated weights, and its multiple.
_PADS_AFTER_LOADING = {
    **{
        (kernel, kind): ("marlin_utils", "marlin_moe_padded_intermediate", 64)
        for kernel in ("MARLIN", "BATCHED_MARLIN")
        for kind in ("fp8", "mxfp8", "int")
    },
    ("FLASHINFER_CUTEDSL", "nvfp4"): ("flashinfer_utils", "align_fp4_moe_hidden_dim_for_fi", 64),
}


def _obstacle(layer: RoutedExperts) -> str:
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts as Common

    method = loaded_sizes(layer)[0]
    steps = (name for name in vars(Common) if name == "weight_loader" or name.startswith("_load_"))
    if (
        is_gpt_oss(layer.moe_config)
        or engine_setting("model_config.hf_config.model_type") in formats.MODEL_LOADERS
        or any(getattr(type(layer), name) is not getattr(Common, name) for name in steps)
    ):
        return OWN_LOADER
    wrapped = not all(is_method_of(layer, loader) for loader in loaders_of(layer).values())
    if wrapped and not by_class(formats.KNOWN_LOADERS, type(method)):
        return f"{type(method).__name__} loads its weights in a way of its own"
    if obstacle := load_obstacle(server_flags()):
        return obstacle
    return "its weights have activation ordering" if orders_activations(method) else ""


def read_layer(layer: RoutedExperts) -> Layer:
    config, rocm = layer.moe_config, sys.modules.get("vllm.platforms.rocm")
    return Layer(
        encoding_of(layer),
        Sizes(config.hidden_dim_unpadded, logical_intermediate(config)),
        config.tp_size,
        config.is_act_and_mul,
        config.has_bias,
        bool(rocm and rocm.on_gfx950()),
        by_class(formats.QUANTISED_AT_LOAD, type(layer.quant_method)),
        _obstacle(layer),
    )


def _pads_bf16_for_trtllm(layer: Any, width: int) -> bool:
    """Converts one expert without data, as far as that goes, and sees whether the size grew."""
    import torch

    convert = sys.modules[f"{FUSED_MOE}.oracle.unquantized"].convert_to_unquantized_kernel_format
    config = copy.copy(layer.moe_config)
    w13, w2 = (torch.empty_like(w[:1], device="meta") for w in (layer.w13_weight, layer.w2_weight))
    with suppress(Exception):
        backend = layer.quant_method.unquantized_backend
        convert(backend, moe_config=config, w13_weight=w13, w2_weight=w2)
    return bool(config.intermediate_size_per_partition > width)


def _after_loading(layer: RoutedExperts, kernel: Kernel, kind: formats.Kind) -> Sizes:
    """The sizes once vLLM has padded them after loading, as far as the kernel's tiles depend on
    that."""
    config, key = layer.moe_config, (kernel.name, kind)
    hidden, width = config.hidden_dim, config.intermediate_size_per_partition

    def has(module: str, helper: str) -> bool:
        return hasattr(import_module(f"{_UTILS}.{module}"), helper)

    if key == ("FLASHINFER_TRTLLM", "mxfp8"):
        if has("flashinfer_utils", "align_mxfp8_moe_weights_for_fi_trtllm"):
            return Sizes(round_up(hidden, 256), round_up(width, 128))
    elif key == ("FLASHINFER_TRTLLM", "bf16"):
        if width % 128 and _pads_bf16_for_trtllm(layer, width):
            return Sizes(hidden, round_up(width, 128))
    elif config.is_act_and_mul and key in _PADS_AFTER_LOADING:
        module, helper, multiple = _PADS_AFTER_LOADING[key]
        return Sizes(hidden, round_up(width, multiple if has(module, helper) else 1))
    return Sizes(hidden, width)


def _keeps_groups_whole(layer: RoutedExperts, spec: Layer) -> bool:
    import torch

    config, logical, group = layer.moe_config, spec.sizes.intermediate, spec.encoding.unit
    if getattr(config, "tp_shard_with_padding", False) or orders_activations(layer.quant_method):
        return True  # with activation ordering, vLLM cuts no scales
    if is_gpt_oss(config):
        return has_mxfp4_checkpoint(layer)
    if spec.encoding.values != "fp4" or logical % (spec.ranks * group) == 0:
        return False
    # Each column holds its own number, so the first one copied says where rank 1 starts.
    taken, numbers = torch.zeros(1, logical, device="cpu"), torch.arange(logical, device="cpu")
    layer._load_w2(taken, 1, numbers[None].float(), min(1, spec.ranks - 1))
    return spec.ranks > 1 and int(taken[0, 0]) % group == 0


def _zero_points(layer: Any, last_rank: int = 0, expert: int = 0) -> "Tensor | None":
    """What the loader of the Triton fallback for AWQ and GPTQ, which cuts zero points itself, makes
    of ones that are `last_rank` in the last shard. None for a layer without that loader."""
    import torch

    zeros, config = getattr(layer, "w2_qzeros", None), layer.moe_config
    if zeros is None or not zeros.numel() or is_method_of(layer, zeros.weight_loader):
        return None
    words = zeros.shape[1] // 4
    groups = -(-config.intermediate_size // layer.quant_config.group_size)
    given = torch.zeros(groups, words, dtype=torch.int32, device="cpu")
    given[-1] = last_rank
    scratch = torch.zeros_like(zeros, device="cpu")
    zeros.weight_loader(scratch, given, "w2_qzeros", "w2", expert)
    return scratch


def loses_zero_points_under_ep(layer: RoutedExperts) -> bool:
    """Whether that loader takes an expert's number among all for its place on this rank."""
    config = layer.moe_config
    try:
        if config.num_local_experts < config.num_experts:
            _zero_points(layer, expert=config.num_experts - 1)
    except IndexError:
        return True
    return False


def _misplaces_zero_points(layer: Any) -> bool:
    """Whether that loader, on the last rank, fails to take the last shard."""
    from vllm.distributed import get_tensor_model_parallel_world_size

    parallel = layer.moe_config.moe_parallel_config
    if (
        not hasattr(layer, "w2_qzeros")
        or parallel.tp_size <= get_tensor_model_parallel_world_size()
    ):
        return False
    own, parallel.tp_rank = parallel.tp_rank, parallel.tp_size - 1
    try:
        plain, marked = _zero_points(layer), _zero_points(layer, 0x11111111)
    finally:
        parallel.tp_rank = own
    return plain is not None and marked is not None and plain.equal(marked)


def read_built(layer: RoutedExperts, spec: Layer, stock: bool) -> Built:
    """Only of the `stock` layer is it asked how its loader cuts a checkpoint."""
    method, hidden, width = loaded_sizes(layer)
    kernel = kernel_of(layer.quant_method, backend_of(layer))
    refined = max(getattr(method, "weight_scale_refine", None) or (1,))
    fallback = is_a(type(method), "MoeWNA16Method")
    return Built(
        kernel,
        Sizes(hidden, width),
        _after_loading(layer, kernel, spec.quantised_to or spec.encoding.kind),
        refined * getattr(layer, "group_size_div_factor", 1),
        stock and _keeps_groups_whole(layer, spec),
        (refined > 1 or fallback) and kernel.name in ("TRITON", "TRITON_WNA16"),
        stock and spec.sizes.intermediate % spec.ranks == 0 and _misplaces_zero_points(layer),
        fallback,
    )
