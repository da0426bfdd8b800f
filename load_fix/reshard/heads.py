"""Widens the tensors of every layer whose heads the config has padded.

Whatever TP cuts in such a layer is cut by slot, so its padded size tells the checkpoint's. Only
keys and values differ, where several slots have the same KV head.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from moepad.load_fix.reshard import finished, own_minimax_m3, ranks
from moepad.load_fix.reshard.features import UNPADDED
from moepad.load_fix.reshard.head_scales import follow_heads
from moepad.load_fix.reshard.linears import (
    cut_sizes,
    is_cut,
    is_row_parallel,
    widen_linear,
    widening_of_vector,
)
from moepad.load_fix.reshard.widen import Before, loader_of, precede_each
from moepad.shared import fix_log
from moepad.shared.building import current_model_config
from moepad.shared.fix import Fault, ModelBuild, Stage, Step
from moepad.shared.formats import is_a
from moepad.shared.head_plan import HeadPlan, Mixer
from moepad.shared.padded_heads import padded_heads
from moepad.shared.state import Axis, state_of

if TYPE_CHECKING:
    from torch import Tensor


def plans_by_mixer(text: Any) -> dict[Mixer, HeadPlan]:
    return {each.mixer: each for each in padded_heads(vars(text) if text else {}).plans}


def current_plans() -> dict[Mixer, HeadPlan]:
    """Those of the model or the draft that is being built."""
    return plans_by_mixer(getattr(current_model_config(), "hf_text_config", None))


def slot_axis(plan: HeadPlan, rank: int, padded: int, keys: bool = False) -> Axis:
    size = padded // plan.padded[0]
    held, count = plan.held(rank), plan.groups * plan.parts
    if keys:
        held, count = plan.held_groups(rank), plan.groups
    columns = range(held.start * size, held.stop * size)
    return Axis(count * size, columns, plan.slots * size, plan.ranks, rank)


def _of_its_kind(attention: Any, usual: HeadPlan, second: HeadPlan) -> HeadPlan:
    """The plan whose sizes the layer was built at. If both have those, its window tells."""
    if usual.padded == second.padded:
        slides = attention.sliding_window is not None
        return second if slides == (second.mixer is Mixer.SLIDING_ATTENTION) else usual
    built = (attention.num_kv_heads * second.ranks, attention.num_heads * second.ranks)
    return second if built == second.padded else usual


def _plan_for(module: Any) -> HeadPlan | None:
    plans = current_plans()
    if is_a(type(module), "MambaBase"):
        return next((each for each in plans.values() if each.mixer.has_state), None)
    attention = next((x for x in module.modules() if is_a(type(x), "AttentionLayerBase")), None)
    if attention is None:
        return None
    if second := plans.get(Mixer.GLOBAL_ATTENTION) or plans.get(Mixer.SLIDING_ATTENTION):
        return _of_its_kind(attention, plans[Mixer.ATTENTION], second)
    return plans.get(Mixer.ATTENTION) or plans.get(Mixer.MLA) or plans.get(Mixer.GROUPED_MLA)


def _keeping_the_mean(norm: Any, plan: HeadPlan, widen: Before) -> Before:
    """MiniMax-M2 normalises over all its heads, of which only `share` are now real."""
    share = plan.groups * plan.parts / plan.padded[0]
    norm.variance_epsilon *= share
    norm.workspace = None  # as without peer access: its fused kernel refuses three or six ranks

    def before(given: dict[str, Any]) -> "Tensor | None":
        return widen(given | {"loaded_weight": given["loaded_weight"].float() * share**0.5})

    return before


def _widen_vectors(
    module: Any, name: str, plan: HeadPlan, rank: int, note: Callable[[], None]
) -> None:
    """Sinks and decays, and the norms that span heads."""
    norms = {
        key: child
        for key, child in module.named_children()
        if is_a(type(child), "Mixer2RMSNormGated") or is_a(type(child), "MiniMaxText01RMSNormTP")
    }
    # DeepSeek-V3.2's layer is itself vLLM's MLA, whose parameters are the KV cache's scales.
    owners = norms if is_a(type(module), "MLAAttention") else {"": module, **norms}
    for key, owner in owners.items():
        befores = {}
        for own, vector in owner.named_parameters(recurse=False):
            axis = slot_axis(plan, rank, vector.numel() * plan.ranks, keys=key == "k_norm")
            before = widening_of_vector(f"{plan.mixer.fix_id}: {name}.{key or own}", axis, note)
            if key and not plan.mixer.has_state:
                before = _keeping_the_mean(owner, plan, before)
            # gpt-oss's sinks may have no loader. DeepSeek-V4's are widened before they reach one.
            if loader_of(vector) and own != "attn_sink":
                befores[own] = before
        precede_each(owner, befores)
    follow_heads(module, name, plan, set(owners.values()))


def _unwidened(module: Any) -> dict[str, Any]:
    """Its linear layers that follow the heads. Qwen3.5 replicates `in_proj_ba` when quantised."""
    linears = (
        (key, each) for key, each in module.named_children() if is_cut(each) or key == "in_proj_ba"
    )
    return {key: linear for key, linear in linears if not state_of(linear).share}


def _settle(module: Any) -> None:
    """It is called again if the model replaces one of the linear layers, as EAGLE3 does."""
    output = next((each for each in module.children() if is_row_parallel(each)), None)
    if output is None or not is_cut(output) or not (linears := _unwidened(module)):
        return
    is_new = not state_of(output).share
    if (plan := _plan_for(module)) is None:
        return
    fix_id, rank, name = plan.mixer.fix_id, output.tp_rank, output.prefix.rpartition(".")[0]
    fix_log.commit(fix_id)
    held, each = plan.held(rank), plan.slot_heads
    own = f"heads {held.start * each} to {held.stop * each}" if held else "none of the heads"
    effect = f"{plan.reason}, so this rank holds {own} of each {plan.mixer.value} layer" + (
        f", padded with zeros to {plan.slots * each}" if plan.slots > len(held) else ""
    )
    note = ranks.when_loaded(fix_id, name, plan.groups * plan.parts, held, effect)
    for key, linear in linears.items():
        sizes, qkv = cut_sizes(linear), is_a(type(linear), "QKVParallelLinear")
        if key == "conv1d" and plan.mixer is Mixer.GATED_DELTA_NET:
            sizes = [module.key_dim, module.key_dim, module.value_dim]
        elif key == "conv1d" and plan.mixer is Mixer.KDA:  # from 0.36, q, k and v share one
            sizes = [linear.output_size // 3] * 3
        axes = [slot_axis(plan, rank, size, qkv and n > 0) for n, size in enumerate(sizes)]
        axes = own_minimax_m3.with_whole_index_key(linear, plan, axes)
        for n in getattr(linear, "replicated_shard_ids", ()):  # KDA's low-rank gates
            whole = sizes[n] // plan.ranks
            axes[n] = Axis(whole, range(whole), whole, 1, 0)
        widen_linear(linear, fix_id, axes, note)
    if is_new:
        _widen_vectors(module, name, plan, rank, note)


def _require_all_widened(model: Any, plans: dict[Mixer, HeadPlan]) -> None:
    """A layer that was built at the padded size, and missed, would load other heads' weights."""
    owners = (m for m in model.modules() if any(state_of(each).share for each in m.children()))
    widened = {each for owner in owners if not _unwidened(owner) for each in owner.modules()}
    fix_ids = {mixer.has_state: mixer.fix_id for mixer in plans}
    for name, module in model.named_modules():
        if getattr(module, "is_kv_cache_tp_replicated", False):  # a state that has no heads
            continue
        fix_id = fix_ids.get(is_a(type(module), "MambaBase"))
        if fix_id and is_a(type(module), "AttentionLayerBase") and module not in widened:
            raise fix_log.RefusedError(
                f"moepad: {fix_id}: the projections of {name} were not found, so its heads cannot "
                f"be padded. Use {UNPADDED}."
            )


def _watch(build: ModelBuild) -> None:
    if plans_by_mixer(build.model_config.hf_text_config):
        finished.watch(_settle)


def _check(build: ModelBuild) -> None:
    from vllm.distributed import get_tensor_model_parallel_world_size

    plans = plans_by_mixer(build.model_config.hf_text_config)
    if plans and get_tensor_model_parallel_world_size() > 1:  # `prove` surveys the model unsharded
        _require_all_widened(build.model, plans)


def faults(fix_id: str, build: ModelBuild) -> Iterator[Fault]:
    """The process that padded the config may have had the fix, where this one has not."""
    for each in plans_by_mixer(build.model_config.hf_text_config).values():
        if each.mixer.fix_id == fix_id:
            yield Fault(each.reason, f"Use {UNPADDED}")


STEPS = (Step(Stage.BEFORE, _watch), Step(Stage.CHECK, _check))
