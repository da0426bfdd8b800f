"""What goes to a rank and what comes back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from moepad.harness.lanes import Lane
from moepad.harness.spec import Case
from moepad.shared.judgement import Judgement

BEFORE_RELOAD = "before reload"


@dataclass(frozen=True)
class Job:
    case: Case
    lane: Lane
    repeat: int = 1
    declare_pad: bool = False
    """Give AITER the layer's true `intermediate_pad`, whatever vLLM and the fix would declare."""
    eager_only: bool = False
    mended_aiter: bool = False
    """Have the AITER stand-in zero its scratch, as a mended AITER would."""
    in_turn: bool = False
    """One process runs all the ranks, one after the other."""
    expected: Mapping[tuple[int, int], Any] | None = field(default=None, compare=False, repr=False)
    """The reference's output by (batch, DP rank). With it, a rank sends back only summaries."""

    @property
    def processes(self) -> int:
        return 1 if self.in_turn else self.case.ranks

    @property
    def reads_back(self) -> bool:
        """No stand-in computes these kernels, so the loaded tensors are read back instead."""
        case = self.case
        flashinfer_only = case.vendor == "nvidia" and case.experts.quant in ("nvfp4", "fp8", "bf16")
        return not (self.lane.real or case.part) and (case.in_vllm or flashinfer_only)

    @property
    def modes(self) -> tuple[str, ...]:
        if self.reads_back:
            return ("read-back",)
        traced = not self.in_turn and not self.case.lora
        modes = ("compiled", "opcheck") if self.case.compiled and traced else ("eager",)
        if self.eager_only or not self.lane.gpus:
            return modes
        # The gpu lane's ranks talk over gloo, which a graph cannot hold.
        graph = ("graph",) if self.lane.real or self.processes == 1 else ()
        return tuple(dict.fromkeys((*modes, *(["compiled"] if traced else []), *graph)))


@dataclass(frozen=True)
class Summary:
    """All that a verdict needs of one output."""

    shape: tuple[int, ...]
    digest: bytes
    finite: bool
    worst_error: float = 0.0
    worst_token: int = 0


@dataclass(frozen=True)
class Output:
    mode: str
    run: int
    batch: int
    dp_rank: int
    values: Any
    """A float32 NumPy array, tokens by hidden size. None once there is a summary."""
    summary: Summary | None = None


@dataclass
class Observation:
    """One rank's account of one job."""

    outputs: list[Output] = field(default_factory=list)
    stage: str = "start"
    """How far the rank got: start, build, load, process, run or done."""
    unsupported: str = ""
    no_stand_in: str = ""
    """Why the rank's error says nothing of vLLM or of a fix."""
    guard: list[Judgement] = field(default_factory=list)
    """What the guard makes of each layer or model, as built."""
    kernel: str = ""
    pads: set[tuple[int, int]] = field(default_factory=set)
    """Each (hidden_pad, intermediate_pad) that reached AITER's op."""
    aiter_kernels: set[tuple[str, int]] = field(default_factory=set)
    """Each kernel that AITER launched, with the tokens that it got."""
    hidden_rows: int = 0
    """The live rows that those pads cover."""
    weights_digest: str = ""
    status: dict[str, Any] = field(default_factory=dict)
    stand_ins: set[str] = field(default_factory=set)
