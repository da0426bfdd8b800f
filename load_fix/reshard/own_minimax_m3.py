"""MiniMax-M3's own code. Its indexer chooses the blocks that each KV head attends to, so it has a
query head for each KV head, and one key head for all."""

from collections.abc import Iterable
from typing import Any

from moepad.load_fix.reshard import features
from moepad.shared.fix import Function, Patch
from moepad.shared.formats import is_a
from moepad.shared.head_plan import HeadPlan
from moepad.shared.linear_formats import Config
from moepad.shared.padded_heads import padded_heads
from moepad.shared.state import Axis


def index_heads(text: Config, plan: HeadPlan) -> dict[str, Any]:
    """The changes that give a config an index head for each padded KV head. Empty for any other
    model's. vLLM reads the checkpoint's own spelling at first, and Transformers' in later releases.
    """
    groups, sparse = plan.padded[0], text.get("sparse_attention_config") or {}
    changes: dict[str, Any] = {}
    if "sparse_num_index_heads" in sparse:
        changes["sparse_attention_config"] = {**sparse, "sparse_num_index_heads": groups}
    if "index_topk_blocks" in text:  # DeepSeek's `index_n_heads` do not follow the KV heads
        changes["index_n_heads"] = groups
    return changes


def with_whole_index_key(linear: Any, plan: HeadPlan, axes: list[Axis]) -> list[Axis]:
    """The axes of a linear layer, given those that it would have if all its parts followed the
    heads. The last of the five in a sparse layer's `qkv_proj` is the same on every rank."""
    if not is_a(type(linear), "MinimaxM3QKVParallelLinearWithIndexer"):
        return axes
    if getattr(linear, "replicate_index_q", False):  # a rank would load the other ranks' slots too
        raise features.refusal(plan.mixer.fix_id, plan.reason, "the indexer's context parallelism")
    size = linear.index_head_size
    return [*axes[:-1], Axis(size, range(size), size, ranks=1, rank=0)]


def _reduce_its_own_output(layer: Any, plan: HeadPlan) -> None:
    """For a decoder layer that leaves its last all-reduce to the next norm."""
    moe = layer.block_sparse_moe.experts.moe_config if layer.is_moe_layer else None
    if getattr(moe, "skip_final_all_reduce", False):
        layer.block_sparse_moe.experts.moe_config.skip_final_all_reduce = False
    elif not layer.is_moe_layer and not layer.mlp.down_proj.reduce_results:
        layer.mlp.down_proj.reduce_results = True
    else:
        raise features.refusal(plan.mixer.fix_id, plan.reason, "EAGLE3 in this release")


def _complete_hidden_states(model: Any, numbers: Iterable[int], plan: HeadPlan) -> None:
    """Hidden state `number` is the one that enters that layer, or the final norm."""
    for number in numbers:
        norm_owner, flag = model, "fuse_final_norm_allreduce"
        if number < len(model.layers):
            norm_owner, flag = model.layers[number], "fuse_input_allreduce"
        if number <= len(model.layers) and getattr(norm_owner, flag, False):
            _reduce_its_own_output(model.layers[number - 1], plan)
            setattr(norm_owner, flag, False)


def _wrap_set_layers(original: Function) -> Function:
    """On NVIDIA, EAGLE3 would be given one rank's part of a layer's output, before the all-reduce.
    The releases whose layers have `forward_input_norm` take the hidden states after it."""

    def set_aux_hidden_state_layers(model: Any, layers: Any, *args: Any, **kwargs: Any) -> Any:
        plans = padded_heads(vars(model.config)).plans
        if plans and not any(hasattr(each, "forward_input_norm") for each in model.layers):
            _complete_hidden_states(model, layers, plans[0])
        return original(model, layers, *args, **kwargs)

    return set_aux_hidden_state_layers


PATCHES = (
    Patch(
        "vllm.models.minimax_m3.nvidia.model",
        "MiniMaxM3Model._set_aux_hidden_state_layers",
        _wrap_set_layers,
        ("self", "layers"),
        optional=True,
    ),
)
