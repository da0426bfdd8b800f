"""The layers that are timed on real kernels, and the ways to spread each over the same GPUs."""

from dataclasses import replace
from typing import NamedTuple

from moepad.harness.spec import Case, Experts
from moepad.matrix.cases import BY_ID
from moepad.shared.padding import round_up
from moepad.shared.plan import columns_of, padded_width
from moepad.shared.settings import ALIGN

DECODE = (1, 2, 4, 8, 16, 32, 64)
TOKENS = (*DECODE, 256, 1024, 4096)
PROFILED = (1, 8, 64)
# The hidden size, the experts' size, their number and the top-k.
MODELS = {
    "Qwen3-235B": (4096, 1536, 128, 8),
    "Qwen3-30B": (2048, 768, 128, 8),
    "Qwen3-Next": (2048, 512, 512, 10),
    "GLM-4.5-Air": (4096, 1408, 128, 8),
}
_CUT = (
    ("Qwen3-235B", 8),
    ("Qwen3-30B", 4),
    ("Qwen3-Next", 8),
    ("GLM-4.5-Air", 4),
    ("GLM-4.5-Air", 8),
)
"""GPU counts at which TP cuts a group of 128. At any other, the plugin leaves the layer alone."""


class TimedLayer(NamedTuple):
    model: str
    gpus: int
    quant: str
    marlin: bool
    """On the kernels that Ampere cards get, in place of this card's default ones."""

    @property
    def layer(self) -> tuple[str, int, int, int]:
        """The format, the hidden size, the experts' size and the GPUs."""
        return self.quant, *MODELS[self.model][:2], self.gpus

    @property
    def hides_humming(self) -> bool:
        """Asked for by name, Marlin would refuse integers that those cards give to Triton."""
        return self.marlin and self.quant != "fp8-block"

    @property
    def case(self) -> Case:
        backend = "marlin" if self.marlin and not self.hides_humming else "auto"
        experts = Experts(self.quant, *MODELS[self.model])
        return replace(BY_ID["align-gptq-640-tp8"], experts=experts, tp=self.gpus, backend=backend)

    def variants(self) -> dict[str, Case]:
        """`default` is stock TP too, unless the plugin has to mend that.

        `widened` is a checkpoint that was itself padded, until every rank gets whole groups.
        """
        tp = self.case
        ep, unit = replace(tp, ep=True), tp.experts.encoding.unit
        width = padded_width(columns_of(tp.experts.intermediate, self.gpus, 0, unit), unit)
        # One of two EP groups, cut by TP, is to a kernel half of the experts at a part of the size.
        part = round_up(tp.experts.intermediate * 2 // self.gpus, unit)
        hybrid = replace(ep, tp=2, experts=replace(tp.experts, intermediate=part))
        found = {
            "ep": ep,
            "default": tp,
            "fast": replace(tp, env={ALIGN: "fast"}),
            "hybrid": hybrid,
            "widened": replace(tp, experts=replace(tp.experts, intermediate=self.gpus * width)),
        }
        if self.marlin:
            return found
        if self.quant == "fp8-block":
            return found | {
                "ep-triton": replace(ep, backend="triton"),
                "ep-deep-gemm": replace(ep, backend="deep_gemm"),
                "hybrid": replace(hybrid, backend="triton"),
            }
        return found | {"hybrid": replace(hybrid, env={"VLLM_HUMMING_MOE_GEMM_TYPE": "indexed"})}


DECODED = (
    *(TimedLayer(model, gpus, "fp8-block", False) for model, gpus in _CUT),
    *(TimedLayer("Qwen3-235B", gpus, "fp8-block", False) for gpus in (3, 6)),
    TimedLayer("Qwen3-30B", 4, "gptq-int4", True),
)
"""Those on which the decode kernel is timed."""
LAYOUTS = tuple(
    TimedLayer(model, gpus, quant, marlin)
    for marlin in (False, True)
    for quant in ("gptq-int4", "fp8-block")
    for model, gpus in _CUT
)
