"""What a case is. No torch here: commands and reports read these records."""

from dataclasses import dataclass, field
from typing import Literal

from moepad.harness.encodings import CHECKPOINTS
from moepad.harness.parts import Part
from moepad.shared.formats import Encoding

Vendor = Literal["nvidia", "amd"]
Symptom = Literal["refusal", "error", "nan", "wrong"]
"""A refusal comes while the layer is built, and an error later."""


@dataclass(frozen=True)
class Experts:
    """The routed experts of one MoE layer, as its checkpoint describes them."""

    quant: str
    """A key of `encodings.CHECKPOINTS`."""
    hidden: int
    intermediate: int
    count: int = 2
    top_k: int = 2
    full_size: tuple[int, int] | None = None
    """The real model's count and top-k, which hardware lanes use."""
    situ: bool = False
    clamped: bool = False
    """gpt-oss's activation, on gate and up rows that do not alternate."""
    shared: bool = False
    renormalize: bool = True

    @property
    def encoding(self) -> Encoding:
        return CHECKPOINTS[self.quant].encoding


@dataclass(frozen=True)
class Case:
    id: str
    fix: str
    vendor: Vendor
    experts: Experts
    backend: str
    """The value of --moe-backend."""
    faults: tuple[Symptom, ...] = ()
    """How stock vLLM fails where it has the bug. Empty: it may well be right."""
    error: str = ""
    """A pattern that stock's error must match."""
    control: bool = False
    """No fix may act, and the output must keep every bit."""
    harmless_pad: bool = False
    """A control on which the fix may act: stock is right with its pad, and every bit must stay."""
    refused: bool = False
    """The fix's answer is to refuse the layout while the layer is built."""
    without: tuple[str, ...] = ()
    """Fixes that would mend the layout first, and so are turned off."""
    tp: int = 1
    dp: int = 1
    pp: int = 1
    """Only for a `part`."""
    ep: bool = False
    batches: tuple[tuple[int, ...], ...] = ((5,),)
    """The tokens of each DP rank, call by call."""
    compiled: bool = False
    """Run under Inductor and opcheck even on the CPU. GPU lanes compile every case."""
    repeated: bool = False
    """The fault comes and goes on hardware, so --repeat applies."""
    reload: bool = False
    saved: bool = False
    """The layer runs on the shards that another like it saved, as an engine does once loaded."""
    lora: bool = False
    fused_adapter: bool = False
    """Gate and up come as one LoRA matrix, as gpt-oss's always do."""
    mxfp8: bool = False
    env: dict[str, str] = field(default_factory=dict)
    server: bool = False
    """A whole `vllm serve`, not one layer."""
    part: Part | None = None
    """The layer beside the experts that the case is about. `experts` then has no bearing."""
    trained: str = ""
    """The Hub id of the model to serve. Such a case downloads, and so runs only by name."""
    probe: bool = False
    """Tiny, and what `moepad status` runs."""

    @property
    def ranks(self) -> int:
        return self.tp * self.dp * self.pp

    @property
    def in_vllm(self) -> bool:
        """Whether the kernel is one that vLLM ships itself, and that needs no special chip."""
        return self.backend in ("marlin", "triton", "auto")
