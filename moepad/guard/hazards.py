"""Faults that no fix mends, and that would show only once the weights have been read, or never.

Each function looks at one layer of a built model. Its name is the finding's id in `moepad check`.
"""

import dis
import os
from typing import Any

from moepad.shared import pipeline_stages
from moepad.shared.architectures import SOFTPLUS_ROUTER_COUNTS
from moepad.shared.fix import Fault, ModelBuild
from moepad.shared.formats import (
    FP8_BLOCK,
    MODEL_LOADERS,
    QUANTISED_AT_LOAD,
    ModelLoader,
    by_class,
)
from moepad.shared.kernels import W4A4_ON_AITER, kernel_of
from moepad.shared.layers import backend_of, is_gpt_oss, kind_of, live_columns, loaded_sizes
from moepad.shared.state import state_of


def _on_rocm() -> bool:
    from vllm.platforms import current_platform

    return bool(current_platform.is_rocm())


def shard_overflow(build: ModelBuild, layer: Any) -> Fault | None:
    config = layer.moe_config
    if not is_gpt_oss(config):
        return None
    live, room = len(live_columns(config, layer)), config.intermediate_size_per_partition
    if live <= room:
        return None
    detail = f"gpt-oss's loader gives this rank {live} columns, and vLLM allocates only {room}"
    return Fault(detail, "Add --enable-expert-parallel", "shard-overflow")


def loader_ignores_padding(build: ModelBuild, layer: Any) -> Fault | None:
    loader = MODEL_LOADERS.get(build.model_config.hf_config.model_type)
    if loader is not ModelLoader.AS_ALLOCATED or _on_rocm():
        return None
    config, (_, hidden, width) = layer.moe_config, loaded_sizes(layer)
    if (hidden, width) == (config.hidden_dim_unpadded, len(live_columns(config, layer))):
        return None
    detail = f"the model cuts its experts by the padded size, {hidden} by {width}"
    return Fault(detail, "Add --enable-expert-parallel", "loader-ignores-padding")


def no_weight_layout(build: ModelBuild, layer: Any) -> Fault | None:
    """`align-shards` tries the conversions that fail only in some releases."""
    if kernel_of(layer.quant_method, backend_of(layer)).name != "MARLIN" or not _on_rocm():
        return None
    detail = "vLLM has picked Marlin, which it cannot convert weights for on ROCm"
    return Fault(detail, "Use a checkpoint in another format", "no-weight-layout")


def _sends_batched(config: Any) -> bool:
    """vLLM's own answer also counts `batched_triton`, for which nothing groups the tokens."""
    parallel = config.moe_parallel_config
    if parallel.use_deepep_ll_kernels or parallel.use_nixl_ep_kernels:
        return True
    by_vllm = getattr(config, "use_batched_activation_format", False)
    return by_vllm and config.moe_backend != "batched_triton"


def no_token_batching(build: ModelBuild, layer: Any) -> Fault | None:
    """vLLM asserts this as it builds the kernel."""
    experts = getattr(layer.quant_method, "experts_cls", None)
    if experts is None or experts.is_monolithic():
        return None
    takes_batched = experts.activation_format().name == "BatchedExperts"
    if takes_batched == _sends_batched(layer.moe_config):
        return None
    wants = "grouped by expert" if takes_batched else "as they come"
    detail = f"{experts.__name__} takes tokens {wants}, which is not how they are sent here"
    return Fault(detail, "Use another --moe-backend or --all2all-backend", "no-token-batching")


def kernel_drops_bias(build: ModelBuild, layer: Any) -> Fault | None:
    if not layer.moe_config.has_bias:
        return None
    method, backend = layer.quant_method, backend_of(layer)
    kernel = kernel_of(method, backend)
    # A vLLM that asks its kernels about biases picks none of those that say no.
    asks = hasattr(getattr(method, "experts_cls", None), "_supports_expert_bias")
    if backend != W4A4_ON_AITER and (asks or kind_of(layer) not in kernel.drops_bias):
        return None
    detail = f"the {kernel.name} kernel leaves out the experts' biases, with no error"
    return Fault(
        detail, "Name another --moe-backend: triton, marlin or emulation", "kernel-drops-bias"
    )


def router_weights_twice(build: ModelBuild, layer: Any) -> Fault | None:
    """vLLM puts them on the experts' input, and then hands them to a kernel that does not ask."""
    on_input = getattr(layer, "apply_router_weight_on_input", False)
    if not on_input or backend_of(layer) != "FLASHINFER_B12X":
        return None
    code = dis.get_instructions(layer.quant_method.experts_cls.apply)
    if any("apply_router_weight_on_input" in step.argrepr for step in code):
        return None
    detail = "the FLASHINFER_B12X kernel applies the router's weights a second time, with no error"
    return Fault(detail, "Name another --moe-backend", "b12x-unsupported")


def fp8_blocks_at_load(build: ModelBuild, layer: Any) -> Fault | None:
    if by_class(QUANTISED_AT_LOAD, type(layer.quant_method)) != "fp8-block":
        return None
    config, block = layer.moe_config, FP8_BLOCK.group
    hidden, width = config.hidden_dim, config.intermediate_size_per_partition
    if hidden % block == width % block == 0:
        return None
    detail = f"a layer of {hidden} by {width} on a rank is no whole number of blocks of {block}"
    return Fault(detail, "Add --enable-expert-parallel", "fp8-blocks-at-load")


def _softplus_router_takes(count: int, like: Any) -> bool:
    """Tried on one token, since a later vLLM may have more kernels. `like` is on its device."""
    import torch
    from vllm import _custom_ops

    if not like.is_cuda:
        return False
    weights, logits = (like.new_zeros((1, n), dtype=torch.float32) for n in (1, count))
    ids = like.new_zeros((1, 1), dtype=torch.int32)
    try:
        _custom_ops.topk_hash_softplus_sqrt(weights, ids, ids.clone(), logits)
    except RuntimeError as error:
        return "Unsupported expert number" not in str(error)
    return True


def router_expert_count(build: ModelBuild, layer: Any) -> Fault | None:
    count = layer.moe_config.num_logical_experts - state_of(layer.moe_config).spare_experts
    if getattr(layer, "scoring_func", "") != "sqrtsoftplus" or count in SOFTPLUS_ROUTER_COUNTS:
        return None
    if _softplus_router_takes(count, next(layer.parameters())):
        return None
    counts = ", ".join(map(str, SOFTPLUS_ROUTER_COUNTS))
    detail = f"the router's kernel takes {counts} experts, not {count}"
    return Fault(detail, "Use a checkpoint with one of those numbers", "router-expert-count")


def _shares_topk(module: Any) -> bool:
    own = vars(module)  # an indexer that exists is a submodule, and is not among these
    lacks_indexer = own.get("use_sparse") and own.get("indexer", True) is None
    return bool(lacks_indexer or own.get("skip_topk") or own.get("skip_index_topk"))


def pipeline_shared_topk(build: ModelBuild, layer: Any) -> Fault | None:
    """A vLLM that sends the top-k on has a further tensor between its stages."""
    stages = build.config.parallel_config.pipeline_parallel_size
    stage = pipeline_stages.stage_of(build.model) if stages > 1 else None
    if stage is None or not stage.start_layer:
        return None
    modules = stage.layers.modules()
    first = next((x for x in modules if _shares_topk(x) or getattr(x, "indexer", None)), None)
    if first is None or not any(map(_shares_topk, first.modules())):
        return None
    if pipeline_stages.received_by(stage) - {"hidden_states", "residual"}:
        return None
    count, partition = len(stage.layers), os.environ.get(pipeline_stages.PARTITION, "")
    sharing = pipeline_stages.sharing_layers(build.model_config.hf_text_config.to_dict(), count)
    cure = pipeline_stages.cure(
        sharing, count, pipeline_stages.first_layers(count, stages, partition)
    )
    return Fault(pipeline_stages.fault(stage.start_layer), cure, pipeline_stages.FINDING)


HAZARDS = (
    shard_overflow,
    loader_ignores_padding,
    no_weight_layout,
    no_token_batching,
    kernel_drops_bias,
    router_weights_twice,
    fp8_blocks_at_load,
    router_expert_count,
    pipeline_shared_topk,
)
