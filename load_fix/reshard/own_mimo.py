"""What MiMo-V2's own code cuts by rank: its sinks, and its q, k and v in FP8 blocks.

Those were quantised in chunks, one for each KV head of a full-attention layer. A chunk has its
queries, keys and values in turn, and since a key has 192 rows, a block may span two heads or the
last two parts. So the plan moves whole chunks, and vLLM gets a fused `qkv_proj` with more of them,
which it cuts as it would any other.
"""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from moepad.load_fix.reshard.features import UNPADDED
from moepad.load_fix.reshard.heads import current_plans, plans_by_mixer, slot_axis
from moepad.load_fix.reshard.own_code import with_widened_sinks
from moepad.load_fix.reshard.widen import widened
from moepad.shared import fix_log
from moepad.shared.fix import Function, Patch
from moepad.shared.head_plan import HeadPlan, Mixer
from moepad.shared.plan import PAD_HEADS
from moepad.shared.state import LayerState, Share, remember

if TYPE_CHECKING:
    from torch import Tensor

_MODULE = "vllm.model_executor.models.mimo_v2"
_PROJECTION = re.compile(r"(.*\.self_attn)\.(q|k|v|qkv)_proj\.(weight|weight_scale_inv)")
_WEIGHT, _SCALE, _BLOCK = "weight", "weight_scale_inv", 128
Weights = Iterable[tuple[str, "Tensor"]]


def _refuse(name: str, fault: str) -> NoReturn:
    raise fix_log.RefusedError(
        f"moepad: {PAD_HEADS}: {name} {fault}, so its heads cannot be padded. Use {UNPADDED}."
    )


def _wrap_attention(original: Function) -> Function:
    """Marks `qkv_proj` as widened, since its tensors will bypass its own loader."""

    def init(attention: Any, *args: Any, **kwargs: Any) -> None:
        original(attention, *args, **kwargs)
        plan, linear = current_plans().get(Mixer.ATTENTION), attention.qkv_proj
        if plan and linear.tp_size > 1 and hasattr(linear, _SCALE):
            if linear.bias is not None:
                _refuse(linear.prefix, "has both FP8 blocks and a bias")
            remember(linear, LayerState(Share(plan.groups, plan.held(linear.tp_rank)), PAD_HEADS))

    return init


def _cuts_by_chunk(model: Any) -> bool:
    """Older releases take each KV head for a chunk, or in the draft each TP rank."""
    cut = getattr(sys.modules[type(model).__module__], "_shard_fp8_qkv_proj", None)
    return cut is not None and "ckpt_tp" in inspect.signature(cut).parameters


def _fused(parts: list["Tensor"], plan: HeadPlan, rank: int) -> "Tensor":
    """The rank's chunks and then chunks of zeros, in every rank's place. `parts` are those of q, k
    and v, or the one that has all three."""
    import torch

    bits = torch.uint8 if parts[0].element_size() == 1 else parts[0].dtype  # `cat` lacks FP8
    chunks = torch.cat([part.view(bits).unflatten(0, (plan.groups, -1)) for part in parts], 1)
    axis = slot_axis(plan, rank, plan.padded[0])
    return widened(chunks, {0: axis}, (1,)).flatten(0, 1).view(parts[0].dtype)


def _require_chunks(name: str, weight: "Tensor", scale: "Tensor", chunks: int) -> None:
    rows, rest = divmod(len(weight), chunks)
    if rest or len(scale) != chunks * -(-rows // _BLOCK):
        sizes = f"{len(scale)} rows of scales for {len(weight)} rows"
        _refuse(name, f"has {sizes}, which are not {chunks} chunks with blocks of their own")


def _in_padded_chunks(model: Any, plan: HeadPlan, weights: Weights) -> Weights:
    parameters = dict(model.named_parameters())
    # vLLM may call the loader several times, and a layer's tensors may come in different calls.
    waiting: dict[str, dict[tuple[str, str], Tensor]] = vars(model).setdefault("_moepad_qkv", {})

    def complete(layer: str, parts: list[str]) -> Iterator[tuple[str, "Tensor"]]:
        own, rank = waiting.pop(layer), model.get_submodule(layer).qkv_proj.tp_rank
        if not _cuts_by_chunk(model):
            _refuse(layer, "is in FP8 chunks, which this release of vLLM cuts in another way")
        for part in parts:
            name = f"{layer}.{part}_proj"
            _require_chunks(name, own[part, _WEIGHT], own[part, _SCALE], plan.groups)
        for kind in (_WEIGHT, _SCALE):
            tensor = _fused([own[part, kind] for part in parts], plan, rank)
            yield f"{layer}.qkv_proj.{kind}", tensor

    for name, tensor in weights:
        found = _PROJECTION.fullmatch(name)
        if found and f"{found[1]}.qkv_proj.{_SCALE}" in parameters:
            layer, part, kind = found.groups()
            own = waiting.setdefault(layer, {})
            own[part, kind] = tensor.clone()  # some loaders reuse their buffer
            parts = [part] if part == "qkv" else [*"qkv"]
            if len(own) == 2 * len(parts):
                yield from complete(layer, parts)
        elif found and found[2] == "qkv" and ".mtp." in name and name in parameters:
            _refuse(name, "is fused, and vLLM takes it to be in one chunk for each TP rank")
        else:
            yield name, tensor


def _wrap_load(original: Function) -> Function:
    def load_weights(model: Any, weights: Weights, *args: Any, **kwargs: Any) -> Any:
        if plan := plans_by_mixer(model.config).get(Mixer.ATTENTION):
            weights = _in_padded_chunks(model, plan, weights)
        return original(model, weights, *args, **kwargs)

    return with_widened_sinks(load_weights, "attention_sink_bias")


def _wrap_tower_attention(original: Function) -> Function:
    """In a replicated tower it would still look for its sinks at its TP rank's place."""

    def init(attention: Any, *args: Any, **kwargs: Any) -> None:
        original(attention, *args, **kwargs)
        if attention.tp_size == 1:
            attention.tp_rank = 0

    return init


TOWER_PATCH = Patch(
    f"{_MODULE}_omni", "MiMoVisionAttention.__init__", _wrap_tower_attention, ("self",), True
)
_READS = ("self", "weights")
PATCHES = (
    Patch(_MODULE, "MiMoV2Attention.__init__", _wrap_attention, ("self",), optional=True),
    Patch(_MODULE, "MiMoV2Model.load_weights", _wrap_load, _READS, optional=True),
    Patch(f"{_MODULE}_mtp", "MiMoV2MTP.load_weights", _wrap_load, _READS, optional=True),
)
