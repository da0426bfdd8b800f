"""What TP does to the layers around the routed experts, and what the planner makes of each."""

from collections.abc import Iterator
from math import lcm
from typing import NamedTuple

from moepad.preflight.inputs.around import Mlp
from moepad.preflight.inputs.families import DEEPSEEK_V4, DEEPSEEK_V41
from moepad.preflight.inputs.layout import why_heads_unfit, why_state_heads_unfit
from moepad.preflight.names import Chip
from moepad.preflight.rules.deployment import Deployment
from moepad.preflight.rules.tower import TOWERS_THAT_COPE, tower_ranks, why_tower_unfit
from moepad.shared import plan
from moepad.shared.architectures import UNTIL_PROVED
from moepad.shared.head_plan import HeadPlan, Mixer, plan_heads
from moepad.shared.kernels import CUTLASS_FP8_ROWS, HUMMING_COLUMNS
from moepad.shared.padding import round_up

_CUT_SHARED_EXPERTS = ("Qwen3Moe", "Qwen3VLMoe", "Qwen3OmniMoe", "Mellum", "K2Horizon")
"""By the start of the architecture's name: those with a MoE block that never keeps it whole."""


class Misfit(NamedTuple):
    fix_id: str
    reason: str
    cure: str
    obstacle: str = ""
    silent: bool = False
    """Whether stock vLLM may build it all the same."""


def cuts_shared_expert(d: Deployment) -> bool:
    """Sequence parallelism spares it. DeepSeek-V4 lacks that on AMD, and pads it on NVIDIA."""
    deepseek_v4 = d.model.family in (DEEPSEEK_V4, DEEPSEEK_V41)
    return d.gpu.rocm if deepseek_v4 else not d.sequence_parallel


def _unit(d: Deployment, mlp: Mlp) -> int:
    """The multiple of columns that a rank needs, for the format and then for its kernel."""
    if mlp.format.fp8_by_row and d.release <= 32 and not d.gpu.rocm and d.gpu.chip is not Chip.SM80:
        return CUTLASS_FP8_ROWS // (1 + d.model.gated)
    # What Machete cannot take goes to Humming, where that comes before Marlin.
    columns = mlp.format.columns
    on_humming = columns > 1 and d.gpu.chip is Chip.SM90 and d.release >= 32
    return lcm(columns, HUMMING_COLUMNS) if on_humming else columns


def mlp_width(d: Deployment, mlp: Mlp, ranks: int) -> int:
    """The MLP's width on each rank, with the plugin."""
    fits = ranks == 1 or mlp.size % (ranks * _unit(d, mlp)) == 0
    return mlp.size // ranks if fits else plan.dense_width(mlp.size, ranks)


def vocab_rows(vocab: int, ranks: int) -> int:
    """The vocabulary's rows on all ranks together, with the plugin."""
    stock = round_up(vocab, plan.VOCAB_TILE)
    return round_up(vocab, plan.vocab_multiple(ranks)) if stock % ranks else stock


def head_plans(d: Deployment) -> list[HeadPlan]:
    around = d.model.around
    kinds = [heads for heads, layers in around.heads if layers]
    return plan_heads(kinds, d.layout.tp) if around.padded else []


def _mlps(d: Deployment) -> Iterator[Misfit]:
    around, ranks = d.model.around, d.layout.tp
    # Its FP8 blocks are `shared-expert-split`'s.
    in_blocks = d.model.shared_block > 1 and around.shared.size % ranks == 0
    shared = {"shared expert": around.shared} if cuts_shared_expert(d) and not in_blocks else {}
    model_type, sizes = around.tower
    size = dict(sizes).get("vt_intermediate_size", 0) if model_type in TOWERS_THAT_COPE else 0
    tower = {"vision tower MLP": Mlp(size)} if tower_ranks(d) > 1 else {}
    for name, mlp in ({"dense MLP": around.dense} | shared | tower).items():
        group = mlp.format.columns
        if ranks == 1 and mlp.size % group and mlp.format.rows != group:
            reason = f"the {name}'s {mlp.size} columns are no whole number of groups of {group}"
            yield Misfit(plan.PAD_DENSE, reason, "", "it pads only what TP cuts, from TP2 on")
        if (width := mlp_width(d, mlp, ranks)) * ranks == mlp.size:
            continue
        fault = f"do not divide among {ranks} TP ranks"
        if divides := mlp.size % ranks == 0:
            fault = f"over {ranks} TP ranks are no whole number of groups of {group}"
        if mlp.size % (ranks * group) == 0:
            fault = f"over {ranks} TP ranks are no multiple of the kernel's {_unit(d, mlp)}"
        yield Misfit(
            plan.PAD_DENSE,
            f"the {name}'s {mlp.size} columns {fault}",
            f"each rank allocates {width} columns",
            ("its weights have activation ordering" if mlp.format.ordered else ""),
            silent=divides and mlp.format.rows != _unit(d, mlp),
        )


def _heads(d: Deployment) -> Iterator[Misfit]:
    if reason := why_heads_unfit(d.model, d.layout.tp):
        sizes = ", ".join(str(n) for n in range(1, 65) if not why_heads_unfit(d.model, n))
        unshown = f"padded heads have not been shown to be right for {d.model.around.architecture}"
        unshown += f" (TP {sizes} fit){UNTIL_PROVED}"
        if d.model.around.padded:
            unshown = f"the config lacks the sizes of its heads (TP {sizes} fit)"
        of_state = reason == why_state_heads_unfit(d.model, d.layout.tp)
        fix_id = plan.PAD_MAMBA_HEADS if of_state else plan.PAD_HEADS
        yield Misfit(fix_id, reason, "", unshown)
    formats = {heads.mixer: heads.format for heads, _ in d.model.around.heads}
    for each in head_plans(d):
        idle = sum(not each.held(rank) for rank in range(each.ranks))
        groups = "group" if each.mixer.keeps_groups else "KV head"
        cure = f"each rank allocates {each.slots * each.slot_heads} {each.mixer.value} heads"
        if each.groups < each.heads:
            cure += f" with {each.slots} {groups}{'s' if each.slots > 1 else ''}"
        cure += f", and on {idle} of the ranks they are all zeros" if idle else ""
        obstacle = "its weights have activation ordering" if formats[each.mixer].ordered else ""
        if each.mixer is Mixer.MAMBA and formats[each.mixer].rows > 16:
            obstacle = "the heads' gates share their scales, which are by block"
        yield Misfit(each.mixer.fix_id, each.reason, cure, obstacle)


def _cut_under_sequence_parallelism(d: Deployment) -> Iterator[str]:
    """Who cuts which MLP, where each rank must hold the whole."""
    if not d.sequence_parallel:
        return
    around, shared = d.model.around, d.model.around.shared.size
    if d.model.family.via_transformers and shared and shared % d.layout.tp == 0:
        yield "vLLM's Transformers backend cuts the shared expert"
    if around.architecture.startswith(_CUT_SHARED_EXPERTS) and shared:
        yield "the model cuts its shared expert"
    if around.architecture.startswith("Glm5Next") and d.release == 30 and around.dense.layers:
        yield "the model cuts its dense MLP"


def misfits(d: Deployment) -> Iterator[Misfit]:
    around, ranks = d.model.around, d.layout.tp
    yield from _heads(d)
    stock, rows = round_up(around.vocab, plan.VOCAB_TILE), vocab_rows(around.vocab, ranks)
    if stock % ranks:
        reason = f"vLLM pads the vocabulary to {stock}, which {ranks} TP ranks do not divide"
        yield Misfit(plan.PAD_VOCAB, reason, f"it is padded to {rows}")
    yield from _mlps(d)
    for fault in _cut_under_sequence_parallelism(d):
        reason = f"{fault} under sequence parallelism, with wrong output"
        yield Misfit(plan.PAD_DENSE, reason, "each rank holds all of it", silent=True)
    if reason := why_tower_unfit(d):
        yield Misfit(plan.REPLICATE_VISION, reason, "each rank holds all of it")
