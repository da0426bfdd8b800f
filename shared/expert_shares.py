"""The planner for expert parallelism whose ranks do not divide the experts. It is pure.

vLLM gives the first ranks one expert more (128 become 43, 43 and 42), and keeps a map of who holds
which. Much of what runs the experts never reads that map. It takes a rank's first expert to be the
rank's number times its share: 84 on the last rank here, where it is 86.
"""

from math import lcm
from typing import NamedTuple

from moepad.shared.kernels import Kernel
from moepad.shared.padding import round_up

PAD_EXPERTS = "pad-experts"
FUSED_SHARED_EXPERTS = "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS"
_TAKE_ANY_SHARES = ("", "naive", "allgather_reducescatter", "flashinfer_nvlink_one_sided")
"""Values of --all2all-backend. FlashInfer's one-sided kernel deals the experts out as vLLM does."""
_COUNT_IN_FOURS = ("FLASHINFER_TRTLLM", "flashinfer_nvlink_two_sided", "flashinfer_all2allv")


class Spread(NamedTuple):
    """One layer's experts over the ranks of expert parallelism, and what works on them."""

    experts: int
    ranks: int
    kernel: Kernel
    monolithic: bool = False
    all2all: str = ""
    """Empty where every rank has every token, as with TP alone."""
    round_robin: bool = False
    lora: bool = False
    gpt_oss: bool = False


class Shares(NamedTuple):
    """What is done for a layer that stock vLLM would get wrong."""

    reason: str
    spares: int = 0
    """Experts that are added after the last, so that the shares are equal. None is routed to."""
    tells_kernel: bool = False
    """A monolithic kernel routes by itself, and takes no expert that the router lacks. So it keeps
    vLLM's shares, and is told where its own starts."""
    obstacle: str = ""
    """The flag that rules the mend out, if one does."""


def _who_assumes_equal_shares(spread: Spread) -> str:
    if not spread.kernel.reads_expert_map:
        return f"the {spread.kernel.name} kernel"
    if spread.all2all not in _TAKE_ANY_SHARES:
        return f"the all2all backend {spread.all2all}"
    if spread.gpt_oss:
        return "gpt-oss's loader"
    return "vLLM's loader of LoRA adapters" if spread.lora else ""


def plan_shares(spread: Spread) -> Shares | None:
    """None leaves the layer as stock vLLM builds it."""
    experts, ranks = spread.experts, spread.ranks
    if ranks == 1 or not (who := _who_assumes_equal_shares(spread)):
        return None
    uneven = experts % ranks != 0
    # The all2all backends that allow round robin renumber the experts for it, in equal shares.
    if spread.round_robin and (uneven or not spread.all2all):
        reason = f"{who} takes each rank to hold an equal run of consecutive experts"
        return Shares(reason, obstacle="--expert-placement-strategy round_robin")
    if not uneven:
        return None
    reason = (
        f"the number of experts, {experts}, does not divide among {ranks} EP ranks, and {who} "
        "takes the shares to be equal"
    )
    if spread.kernel.reads_expert_map and spread.all2all in _TAKE_ANY_SHARES:
        return Shares(reason)
    if spread.lora:
        return Shares(reason, obstacle="--enable-lora")
    if spread.monolithic:
        return Shares(reason, tells_kernel=True)
    in_fours = spread.kernel.name in _COUNT_IN_FOURS or spread.all2all in _COUNT_IN_FOURS
    return Shares(reason, round_up(experts, lcm(ranks, 4 if in_fours else 1)) - experts)
