"""Why a layer that vLLM has built would not run right, read off its tensors and its kernel's
class."""

import inspect
import math
import sys
from typing import NamedTuple

from moepad.load_fix.own_columns import has_own_zero_point_loader
from moepad.shared.alignment import CK_SIZES, HIDDEN_TILE, TILE, marlin_tile, refined_blocks_overrun
from moepad.shared.fix import Function
from moepad.shared.layers import FUSED_MOE, kernel_of
from moepad.shared.padding import MXFP4_GROUP, NVFP4_GROUP, round_up
from moepad.shared.protocols import RoutedExperts

_UTILS = "vllm.model_executor.layers.quantization.utils"


class Weights(NamedTuple):
    bits: int
    integers: bool
    group: int
    """The columns that must stay on one rank: those of a scale, or else of a packed word."""


class Tile(NamedTuple):
    """What the kernel needs, and the layer lacks."""

    kernel: str
    intermediate: int
    hidden: int
    certain: bool
    """False where the library may find another kernel by itself."""


def _refinement(layer: RoutedExperts) -> int:
    """Into how many smaller blocks vLLM cuts each side of an FP8 block, to fit the shard."""
    return max(getattr(layer.quant_method, "weight_scale_refine", None) or (1,))


def read_weights(layer: RoutedExperts) -> Weights:
    """From `w13`, whose columns no rank cuts."""
    import torch

    config, tensors = layer.moe_config, dict(layer.named_parameters(recurse=False))
    weight = next(
        tensors[n] for n in ("w13_qweight", "w13_weight_packed", "w13_weight") if n in tensors
    )
    scales = [
        tensors[n].numel()
        for n in ("w13_scales", "w13_weight_scale_inv", "w13_weight_scale")
        if n in tensors
    ]
    rows = (
        config.num_local_experts
        * config.intermediate_size_per_partition
        * (1 + config.is_act_and_mul)
    )
    bits = round(8 * weight.nbytes / (rows * config.hidden_dim))
    integers = "w13_qweight" in tensors or weight.dtype == torch.int32
    group = 32 // bits if integers else 1
    block = getattr(layer, "weight_block_size", None)
    if bits == 8 and block and block[0] > 1:
        group = math.lcm(*block) // _refinement(layer)
    elif scales and scales[0] > rows:
        group = 2 ** round(math.log2(rows * config.hidden_dim / scales[0]))
    return Weights(bits, integers, group)


def is_fp4(weights: Weights) -> bool:
    return (
        weights.bits == 4 and not weights.integers and weights.group in (MXFP4_GROUP, NVFP4_GROUP)
    )


def _function(module: str, name: str) -> Function:
    function: Function = inspect.unwrap(getattr(sys.modules[module], name))
    return function


def _marlin(layer: RoutedExperts, weights: Weights) -> tuple[int, int]:
    config = layer.moe_config
    if config.hidden_dim % TILE:
        return TILE, HIDDEN_TILE
    tile, width = marlin_tile(config.hidden_dim), config.intermediate_size_per_partition
    if is_fp4(weights):
        return (1 if weights.group == NVFP4_GROUP else tile), 1  # vLLM pads NVFP4 itself
    # Once it has this helper, vLLM pads the other formats to 64 after loading, if they are gated.
    pads = hasattr(sys.modules[f"{_UTILS}.marlin_utils"], "marlin_moe_padded_intermediate")
    return (1 if pads and config.is_act_and_mul and round_up(width, TILE) % tile == 0 else tile), 1


def _aiter(layer: RoutedExperts, weights: Weights) -> int:
    width = layer.moe_config.intermediate_size_per_partition
    if weights.bits == 8 and width == 192:  # gfx950's second FP8 stage has no tile of 64
        from vllm.platforms.rocm import on_gfx950

        return 2 * TILE if on_gfx950() else 1
    return 1 if width in CK_SIZES else 2 * TILE


def _needs(layer: RoutedExperts, weights: Weights, kernel: str) -> tuple[int, int]:
    """The multiples that the kernel needs, where vLLM does not pad to them after loading."""
    gated = layer.moe_config.is_act_and_mul
    if "Marlin" in kernel:
        return _marlin(layer, weights)
    if kernel == "CutlassExpertsMxfp4":
        return 2 * TILE, HIDDEN_TILE
    if is_fp4(weights) and weights.group == NVFP4_GROUP and gated:
        if kernel == "FlashInferCuteDSLExperts":
            prepare = "prepare_nvfp4_moe_layer_for_flashinfer_cutedsl"
            code = _function(f"{_UTILS}.flashinfer_fp4_moe", prepare).__code__
            # If it pads, it must tell the kernel the new size.
            return (1 if "intermediate_size_per_partition" in code.co_names else TILE), 1
        if kernel in ("FlashInferExperts", "CutlassExpertsFp4", "FlashInferCuteDSLBatchedExperts"):
            return TILE, 1
    if kernel.startswith("TrtLlmBf16") and gated:
        convert = _function(
            f"{FUSED_MOE}.oracle.unquantized", "convert_to_unquantized_kernel_format"
        )
        # The wording of releases that pad only ungated experts. They are past, and cannot change.
        return (2 * TILE if "if not is_act_and_mul" in inspect.getsource(convert) else 1), 1
    if kernel == "AiterExperts" and weights.bits > 4 and weights.group == 1:
        return _aiter(layer, weights), 1
    if kernel in ("TritonOrCutlassExperts", "CutlassBatchedExpertsFp8"):
        return 16, 1
    if (
        kernel == "UnfusedOAITritonExperts"
        and layer.moe_config.intermediate_size_per_partition == TILE
    ):
        return 2 * TILE, 1  # at this one width, Triton fails to compile it
    return 1, 1


def missed_tile(layer: RoutedExperts, weights: Weights) -> Tile | None:
    config, kernel = layer.moe_config, kernel_of(layer)
    group = 1
    if weights.bits == 16 and hasattr(layer.quant_method, "fp8_backend"):  # quantised at load
        weights = weights._replace(bits=8)
    elif weights.bits == 16 and hasattr(layer.quant_method, "nvfp4_backend"):
        weights, group = Weights(4, False, NVFP4_GROUP), NVFP4_GROUP
    intermediate, hidden = _needs(layer, weights, kernel)
    tile = Tile(
        kernel,
        max(intermediate, group),
        hidden,
        certain=(kernel, weights.bits) != ("AiterExperts", 8)
        or config.intermediate_size_per_partition in CK_SIZES,
    )
    fits = not (
        config.intermediate_size_per_partition % tile.intermediate
        or config.hidden_dim % tile.hidden
    )
    return None if fits else tile


def misreads_partial_blocks(layer: RoutedExperts, weights: Weights) -> bool:
    """vLLM repeats a last, partial block's scale as often as the others', which is too often."""
    config = layer.moe_config
    return refined_blocks_overrun(
        config.hidden_dim,
        config.intermediate_size,
        config.tp_size,
        weights.group,
        _refinement(layer),
    )


def loses_zero_points_under_ep(layer: RoutedExperts) -> bool:
    """Whether that loader takes an expert's number among all for its place on this rank."""
    import torch

    config = layer.moe_config
    if config.num_local_experts == config.num_experts or not has_own_zero_point_loader(layer):
        return False
    zeros, group = layer.w13_qzeros, getattr(layer.quant_config, "group_size", 1)
    words = config.intermediate_size * read_weights(layer).bits // 32
    given = torch.zeros(config.hidden_dim // group, words, dtype=torch.int32)
    try:
        zeros.weight_loader(zeros, given, "w13_qzeros", "w1", config.num_experts - 1)
    except IndexError:
        return True
    return False


def misplaces_zero_points(layer: RoutedExperts) -> bool:
    """Whether that loader cuts by the TP rank, while the weights are cut by DP too."""
    from vllm.distributed import get_tensor_model_parallel_world_size

    if not has_own_zero_point_loader(layer):
        return False
    loader = layer.w13_qzeros.weight_loader
    by_tp_rank = "get_tensor_model_parallel_rank" in loader.__code__.co_names
    return by_tp_rank and layer.moe_config.tp_size > get_tensor_model_parallel_world_size()


def is_on_slow_path(layer: RoutedExperts) -> bool:
    """Whether vLLM cut the groups finer, or left Marlin, for Triton to take an unaligned size."""
    method = layer.quant_method
    fallback = type(method).__name__ == "MoeWNA16Method" or getattr(
        method, "weight_scale_refine", None
    )
    return bool(fallback) and kernel_of(layer).startswith(("Triton", "MoeWNA16"))
