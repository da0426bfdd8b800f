"""How far vLLM pads a layer's experts, and which columns each rank really holds."""

from collections.abc import Callable
from typing import NamedTuple

from moepad.preflight.backend import Backend, choose_backend, keeps_whole_blocks
from moepad.preflight.deployment import Deployment
from moepad.preflight.errors import NoBackendError
from moepad.preflight.families import DEEPSEEK_V41, GPT_OSS
from moepad.preflight.quant import BYTES_PER_WEIGHT, FP8_BLOCK, GROUPS
from moepad.shared.padding import Extent, Sharding, round_up, shard

LOW_LATENCY_HIDDEN = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)


class Sizes(NamedTuple):
    hidden: int
    intermediate: int


class Rounding(NamedTuple):
    backends: str
    """In the notation of `releases.listed`."""
    hidden: int
    intermediate: int
    when: Callable[[Deployment], bool] = lambda _: True


def _vllm_passes_activation(d: Deployment) -> bool:
    return d.mxfp4_oracle == "deepseek" and d.model.activation in ("silu", "situ")


def _ungated(d: Deployment) -> bool:
    return not d.model.gated


TRTLLM = "FLASHINFER_TRTLLM_MXFP4_BF16{0} FLASHINFER_TRTLLM_MXFP4_MXFP8{0}"
ON_ROCM = """
    AITER_MXFP4_BF16 AITER_TRITON_MXFP4_BF16 AITER_MXFP4_FP8 AITER_MXFP4_MXFP4
    TRITON TRITON_UNFUSED EMULATION
"""
# The multiples that sizes are rounded up to when the weights are created. The first match holds.
AT_CREATION = {
    "mxfp4": (
        Rounding("MARLIN CUTLASS_MXFP4_MXFP4", 1, 1, lambda d: d.mxfp4_oracle == "fixed"),
        Rounding("EMULATION@26", 32, 32),
        Rounding("EMULATION", 1, 1, lambda d: d.quant.method == "quark"),
        Rounding(
            "MARLIN@35",
            256,
            64,
            lambda d: (d.model.family, d.gpu.chip, d.quant.method) == (DEEPSEEK_V41, "sm90", "fp8"),
        ),
        Rounding("MARLIN BATCHED_MARLIN", 256, 128),
        Rounding(TRTLLM.format("@24-26"), 256, 256),
        Rounding(TRTLLM.format(""), 256, 128),
        Rounding("FLASHINFER_CUTLASS_MXFP4_BF16 FLASHINFER_CUTLASS_MXFP4_MXFP8", 128, 128),
        Rounding("DEEPGEMM_MXFP4 CUTLASS_MXFP4_MXFP4", 128, 128),
        Rounding("AITER_MXFP4_BF16@27-27", 1, 1, lambda d: d.model.activation == "situ"),
        Rounding("AITER_MXFP4_BF16@28", 128, 128, _vllm_passes_activation),
        Rounding(
            "TRITON_UNFUSED@31",
            128,
            128,
            lambda d: d.gpu.chip == "gfx942" and _vllm_passes_activation(d),
        ),
        Rounding("AITER_MXFP4_MXFP4@32", 256, 128),
        Rounding(ON_ROCM, 256, 256, lambda d: d.gpu.rocm),
        Rounding("TRITON TRITON_UNFUSED HUMMING EMULATION", 1, 64),
    ),
    "bf16": (
        Rounding("FLASHINFER_TRTLLM@31", 1, 128),
        Rounding("AITER@32", 1, 64, lambda d: d.shard <= 192),
        Rounding("AITER@32", 1, 128),
        Rounding("FLASHINFER_CUTEDSL", 1, 32),
    ),
}
# The same for the copies that a backend makes once the weights have loaded.
AFTER_LOADING = {
    "nvfp4": (
        Rounding("FLASHINFER_TRTLLM FLASHINFER_CUTEDSL@32", 256, 128, _ungated),
        Rounding("FLASHINFER_TRTLLM@24-25", 256, 16),
        Rounding("FLASHINFER_TRTLLM FLASHINFER_CUTEDSL@32", 256, 64),
        Rounding("FLASHINFER_CUTLASS VLLM_CUTLASS", 1, 128, _ungated),
        Rounding("MARLIN", 1, 64, lambda d: d.model.hidden % 128 == 0),
        Rounding("MARLIN", 1, 128),
    ),
    "fp8": (
        Rounding("FLASHINFER_TRTLLM FLASHINFER_CUTLASS", 1, 128, _ungated),
        Rounding("FLASHINFER_TRTLLM FLASHINFER_CUTLASS", 1, 16),
        Rounding("MARLIN@25", 1, 64, lambda d: d.model.gated),
    ),
    "bf16": (
        Rounding("FLASHINFER_TRTLLM", 1, 128, _ungated),
        Rounding("FLASHINFER_TRTLLM@29", 1, 128),
    ),
}


class Layer(NamedTuple):
    """A MoE layer as stock vLLM would build it."""

    d: Deployment
    backend: Backend
    created: Sizes
    """What the loader writes into."""
    allocated: Sizes
    """What the kernel sees."""
    live: tuple[int, ...]
    """The intermediate columns of the checkpoint on each shard."""

    @property
    def hidden(self) -> Extent:
        return Extent(self.d.model.hidden, self.d.model.hidden, self.allocated.hidden)

    @property
    def fullest(self) -> Extent:
        """The intermediate size on the rank with the least padding."""
        return Extent(self.d.model.intermediate, max(self.live), self.allocated.intermediate)

    def gib(self, hidden: int, intermediate: int) -> float:
        """What experts of this size take on the GPU that has the most of them."""
        d = self.d
        experts = -(-(d.model.experts + d.serve.redundant_experts) // d.layout.ep)
        matrices = (2 + d.model.gated) * experts * -(-d.model.moe_layers // d.layout.pp)
        return matrices * hidden * intermediate * BYTES_PER_WEIGHT[d.quant.scheme] / 2**30

    @property
    def padding_gib(self) -> tuple[float, ...]:
        """For each shard."""
        whole = self.gib(*self.allocated)
        return tuple(whole - self.gib(self.d.model.hidden, live) for live in self.live)


def build_layer(d: Deployment) -> Layer:
    backend = choose_backend(d)
    blocks = FP8_BLOCK if keeps_whole_blocks(d) else 1
    asked = Sizes(_all2all_hidden(d), round_up(d.shard, blocks))
    created = _round(d, backend, asked, AT_CREATION)
    in_blocks = d.quant.format == "fp8-block"  # Never padded once it has loaded.
    allocated = created if in_blocks else _round(d, backend, created, AFTER_LOADING)
    live = tuple(min(width, created.intermediate) for width in _live(d))
    return Layer(d, backend, created, allocated, live)


def _round(
    d: Deployment, backend: Backend, sizes: Sizes, rules: dict[str, tuple[Rounding, ...]]
) -> Sizes:
    for rule in rules.get(d.quant.scheme, ()):
        if d.has(backend.name, rule.backends) and rule.when(d):
            return Sizes(
                round_up(sizes.hidden, rule.hidden), round_up(sizes.intermediate, rule.intermediate)
            )
    return sizes


def _all2all_hidden(d: Deployment) -> int:
    hidden = d.model.hidden
    if d.all2all in ("deepep_ht", "deepep_v2"):
        return round_up(hidden, 256)
    if d.all2all in ("deepep_ll", "nixl"):
        if hidden > LOW_LATENCY_HIDDEN[-1]:
            raise NoBackendError(f"this all2all backend has no kernel for hidden size {hidden}")
        return min(size for size in LOW_LATENCY_HIDDEN if size >= hidden)
    return hidden


def shards_by_group(d: Deployment) -> bool:
    """Whether gpt-oss's own loader, which cuts between MXFP4 groups, reads the weights."""
    own_loader = d.model.family is GPT_OSS and d.quant.method in ("native", "quark")
    return own_loader and d.quant.scheme == "mxfp4" and d.model.intermediate % GROUPS["mxfp4"] == 0


def _live(d: Deployment) -> tuple[int, ...]:
    if keeps_whole_blocks(d):
        return live_widths(d, Sharding.BLOCKWISE, FP8_BLOCK)
    return live_widths(d, Sharding.BLOCKWISE if shards_by_group(d) else Sharding.EVEN)


def live_widths(d: Deployment, sharding: Sharding, group: int = GROUPS["mxfp4"]) -> tuple[int, ...]:
    size, ranks = d.model.intermediate, d.layout.shards
    return tuple(len(shard(size, ranks, rank, sharding, group)) for rank in range(ranks))
