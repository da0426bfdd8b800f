"""The faults that show in a log, and what can be said of each without the deployment."""

import functools
from typing import NamedTuple

from moepad.preflight.findings import hazards, model_faults, w4a8
from moepad.preflight.findings.aligned import ABOUT_THE_SIZE
from moepad.preflight.findings.finding import NO_FIX, Finding
from moepad.preflight.findings.limits import LIMITS, VLLM
from moepad.preflight.findings.model_faults import ROUTER_EXPERT_COUNT
from moepad.shared import plan
from moepad.shared.expert_shares import PAD_EXPERTS
from moepad.shared.registry import FIX_IDS, load_fix
from moepad.shared.signs import REFUSAL, ModelPart, Sign

INSTALL = "install this plugin beside vLLM, and check with `moepad status` that the fix is on"
_SHARED_EXPERT_SPLIT = "shared-expert-split"
_OTHER_SIZE = "use a --tensor-parallel-size that fits; `moepad check MODEL --gpus N` lists them"
_WITH_EP = "add --enable-expert-parallel, if the number of GPUs divides the number of experts"
_AROUND_THE_EXPERTS = {
    plan.PAD_DENSE: (ModelPart.DENSE, _OTHER_SIZE),
    plan.PAD_VOCAB: (ModelPart.VOCABULARY, _OTHER_SIZE),
    plan.PAD_HEADS: (ModelPart.ATTENTION, _OTHER_SIZE),
    plan.PAD_MAMBA_HEADS: (ModelPart.MAMBA, _OTHER_SIZE),
    plan.REPLICATE_VISION: (ModelPart.VISION, "add --mm-encoder-tp-mode data"),
    _SHARED_EXPERT_SPLIT: (ModelPart.SHARED_EXPERT, ""),
    PAD_EXPERTS: (ModelPart.EXPERTS, "use a number of GPUs that divides the number of experts"),
    ROUTER_EXPERT_COUNT: (ModelPart.ROUTER, ""),
    "aiter-all-reduce": (ModelPart.ALL_REDUCE, "add --disable-custom-all-reduce"),
}


class Known(NamedTuple):
    id: str
    symptom: str
    upstream: str
    signs: tuple[Sign, ...]
    layer: ModelPart
    fix_id: str
    """Empty if there is none."""
    way_round: str

    @property
    def cure(self) -> str:
        return "; or ".join(filter(None, (self.fix_id and INSTALL, self.way_round)))

    def finding(self, layer: str) -> Finding:
        plugin = f"the plugin mends it with {self.fix_id}" if self.fix_id else NO_FIX
        plugin += ", in a model that it pads" if self.fix_id in plan.WHOLE_MODEL else ""
        detail = f"the log has its error, in the {layer}"
        handled = bool(self.fix_id)
        return Finding(self.id, "error", detail, self.symptom, self.upstream, handled, plugin)


def _known(name: str, symptom: str, upstream: str, signs: tuple[Sign, ...], cure: str) -> Known:
    by_size = name in (*ABOUT_THE_SIZE, _SHARED_EXPERT_SPLIT)
    fix_id = name if name in FIX_IDS else plan.ALIGN_SHARDS if by_size else ""
    of_experts = (ModelPart.EXPERTS, _WITH_EP if by_size else "")
    layer, way_round = _AROUND_THE_EXPERTS.get(name, of_experts)
    fix_id = fix_id if fix_id in FIX_IDS else ""
    return Known(name, symptom, upstream, signs, layer, fix_id, cure or way_round)


@functools.cache
def known_faults() -> dict[str, Known]:
    """Where two have a sign on one line, the first is meant."""
    every = [
        _known(name, "vLLM stops while it starts", f"{VLLM}/issues", signs, cure)
        for name, (cure, signs) in (hazards.SIGNS | model_faults.SIGNS | w4a8.SIGNS).items()
    ]
    every += [_known(x.id, x.symptom, x.upstream, x.signs, "") for x in map(load_fix, FIX_IDS)]
    every += [_known(x.id, x.symptom, x.upstream, x.signs, "") for x in LIMITS]
    known = {each.id: each for each in every if each.signs}
    of_hazards = (rule.__name__.replace("_", "-") for rule in hazards.HAZARDS)
    every += [_known(name, "the guard refuses it", f"{VLLM}/issues", (), "") for name in of_hazards]
    for each in every:
        known.setdefault(each.id, each)
    return known


def _refusals(name: str) -> tuple[Sign, ...]:
    """How the plugin stops a server for a fault that is left unmended."""
    by_the_guard = Sign(f"{REFUSAL}guard: ", rf"BROKEN: {name}[: ]")
    return (by_the_guard, Sign(f"{REFUSAL}{name} is NOT applied"))


def signs() -> list[tuple[str, Sign]]:
    faults = known_faults().items()
    return [(name, sign) for name, fault in faults for sign in (*fault.signs, *_refusals(name))]
