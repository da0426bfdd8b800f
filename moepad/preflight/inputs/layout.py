"""How a deployment spreads over its GPUs, and which layouts a model allows."""

from collections.abc import Iterator
from typing import NamedTuple

from moepad.preflight.inputs.families import GPT_OSS
from moepad.preflight.inputs.model import Model


class Layout(NamedTuple):
    tp: int = 1
    dp: int = 1
    pp: int = 1
    pcp: int = 1
    expert_parallel: bool = False

    @property
    def gpus(self) -> int:
        return self.ranks * self.pp

    @property
    def ranks(self) -> int:
        """The GPUs that share one MoE layer."""
        return self.tp * self.dp * self.pcp

    @property
    def ep(self) -> int:
        """The ways that the experts are split."""
        return self.ranks if self.expert_parallel else 1

    @property
    def shards(self) -> int:
        """The ways that each expert is cut: the MoE's own TP size."""
        return self.ranks // self.ep

    @property
    def name(self) -> str:
        sizes = {"TP": self.tp, "DP": self.dp, "PP": self.pp, "PCP": self.pcp}
        name = " x ".join(f"{axis}{size}" for axis, size in sizes.items() if size > 1) or "TP1"
        return name + (" + EP" if self.ep > 1 else "")

    @property
    def flags(self) -> str:
        sizes = {"data": self.dp, "pipeline": self.pp, "prefill-context": self.pcp}
        flags = [f"--tensor-parallel-size {self.tp}"]
        flags += [f"--{axis}-parallel-size {size}" for axis, size in sizes.items() if size > 1]
        return " ".join(flags + (["--enable-expert-parallel"] if self.ep > 1 else []))


def rearrangements(like: Layout, ranks: int) -> Iterator[Layout]:
    """Every TP x DP of `ranks`, without and with EP, keeping PP and PCP."""
    for tp in range(ranks, 0, -1):
        if ranks % tp == 0:
            layout = like._replace(tp=tp, dp=ranks // tp, expert_parallel=False)
            yield layout
            if layout.ranks > 1:
                yield layout._replace(expert_parallel=True)


def why_heads_unfit(model: Model, ranks: int) -> str:
    """Why the heads do not fit the ranks, in a model whose heads the plugin does not pad. Empty if
    they fit."""
    if model.around.padded and model.around.heads:
        return ""
    if model.heads % ranks:
        return f"{model.heads} attention heads do not divide among {ranks} TP ranks"
    if model.kv_heads % ranks and ranks % model.kv_heads:
        return f"{model.kv_heads} key-value heads do not fit {ranks} TP ranks"
    return _why_uneven(model.around.own.counts, ranks) or why_state_heads_unfit(model, ranks)


def why_state_heads_unfit(model: Model, ranks: int) -> str:
    return _why_uneven(model.around.own.state_counts, ranks)


def _why_uneven(counts: tuple[tuple[str, int], ...], ranks: int) -> str:
    cut = (f"{count} {name}" for name, count in counts if count % ranks)
    return next((f"{words} do not divide among {ranks} TP ranks" for words in cut), "")


def why_impossible(model: Model, layout: Layout, eplb: bool, redundant: int) -> str | None:
    """Why vLLM cannot cut this model this way, whatever the backend."""
    if model.family is GPT_OSS and model.intermediate % layout.shards:
        return (
            f"the intermediate size {model.intermediate} does not divide into "
            f"{layout.shards} shards (TP x DP x PCP, without expert parallelism)"
        )
    if model.family is GPT_OSS and model.intermediate % layout.gpus:
        return f"gpt-oss needs a number of GPUs that divides {model.intermediate}"
    if eplb and layout.ep == 1:
        return "--enable-eplb needs expert parallelism over several GPUs"
    if eplb and (missing := -(model.experts + redundant) % layout.ep):
        return (
            f"EPLB cannot give {model.experts + redundant} experts evenly to {layout.ep} ranks; "
            f"--eplb-config.num_redundant_experts {redundant + missing} makes them divide"
        )
    return None
