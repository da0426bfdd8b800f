"""One MoE layer on one GPU model, release and command line: what every rule is asked about."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from moepad.preflight.errors import NotModelledError
from moepad.preflight.inputs.families import DEEPSEEK_V4, DEEPSEEK_V41, GPT_OSS, KIMI_K3, MINIMAX_M3
from moepad.preflight.inputs.gpu_memory import Memory
from moepad.preflight.inputs.gpus import Gpu
from moepad.preflight.inputs.layout import Layout
from moepad.preflight.inputs.model import Model
from moepad.preflight.inputs.quant import BF16, Quant
from moepad.preflight.inputs.serve import Serve
from moepad.preflight.names import (
    All2All,
    Backend,
    CallStyle,
    Chip,
    Format,
    Method,
    N,
    Names,
    Oracle,
    Request,
    Routing,
    listed,
)
from moepad.preflight.text import plain
from moepad.shared.plan import Sizes

ALL2ALL = {
    "auto": All2All.AG_RS,
    "allgather_reducescatter": All2All.AG_RS,
    "naive": All2All.AG_RS,
    "pplx": All2All.AG_RS,
    "deepep_high_throughput": All2All.DEEPEP_HT,
    "deepep_low_latency": All2All.DEEPEP_LL,
    "deepep_v2": All2All.DEEPEP_V2,
    "nixl_ep": All2All.NIXL,
    "mori": All2All.MORI,
    "mori_high_throughput": All2All.MORI,
    "mori_low_latency": All2All.MORI,
    "flashinfer_all2allv": All2All.TWO_SIDED,
    "flashinfer_nvlink_two_sided": All2All.TWO_SIDED,
    "flashinfer_nvlink_one_sided": All2All.ONE_SIDED,
}
SEQUENCE_PARALLEL: Names[All2All] = (
    All2All.AG_RS,
    All2All.DEEPEP_HT,
    All2All.DEEPEP_LL,
    All2All.MORI,
    All2All.NIXL,
    All2All.ONE_SIDED.since(29),
    All2All.DEEPEP_V2.since(31),
)
ONE_SIDED_TOP_K = (0, 1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 22)
GPUS_IN_A_NODE = 8


class Choice(NamedTuple):
    name: Backend
    kind: CallStyle


@dataclass(frozen=True)
class Deployment:
    model: Model
    quant: Quant
    gpu: Gpu
    release: int
    serve: Serve
    aligned: Sizes | None = None
    """What `align-shards` asks vLLM for, in place of the model's sizes."""
    memory: Memory | None = None
    """Of each GPU. None where the weights' size is not judged."""

    def has(self, name: N, names: Names[N]) -> bool:
        """Whether `names` holds `name` in this release."""
        return name in listed(names, self.release)

    @property
    def layout(self) -> Layout:
        return self.serve.layout

    @property
    def half(self) -> bool:
        """Whether the activations are FP16."""
        return (
            self.model.half
            if self.serve.dtype == "auto"
            else self.serve.dtype in ("half", "float16")
        )

    @property
    def format_name(self) -> str:
        return "fp16" if self.half and self.quant == BF16 else self.quant.format

    @cached_property
    def all2all(self) -> All2All:
        layout, asked = self.layout, self.serve.all2all_backend
        if layout.ep == 1 or not (layout.dp > 1 or (layout.pcp > 1 and self.release >= 26)):
            return All2All.NONE
        if asked not in ALL2ALL:
            raise NotModelledError(f"the all2all backend '{plain(asked)}' is not modelled")
        return (
            All2All.ONE_SIDED if asked == "auto" and self._prefers_one_sided() else ALL2ALL[asked]
        )

    def _prefers_one_sided(self) -> bool:
        one_node = self.serve.nodes == 1 and self.layout.gpus <= GPUS_IN_A_NODE
        carried = (
            BF16,
            Quant(Format.NVFP4, Method.MODELOPT),
            Quant(Format.NVFP4_A16, Method.MODELOPT),
        )
        return (
            self.release >= 35
            and self.gpu.chip is Chip.SM100
            and (one_node or self.gpu.name.startswith("gb"))
            and not self.serve.lora
            and not self.half
            and self.serve.moe_backend == Request.AUTO
            and self.model.top_k in ONE_SIDED_TOP_K
            and self.quant in (*carried, Quant(Format.FP8_BLOCK, Method.FP8))
        )

    @property
    def batched(self) -> bool:
        """Whether the experts get their tokens already grouped by expert."""
        return (
            self.all2all in (All2All.DEEPEP_LL, All2All.NIXL)
            or self.serve.moe_backend == Request.BATCHED_TRITON
        )

    @property
    def sequence_parallel(self) -> bool:
        family = self.model.family
        able = family.sequence_parallel and self.release >= family.sequence_parallel_since
        shared = able and self.layout.tp > 1 and self.layout.dp > 1
        return shared and self.has(self.all2all, SEQUENCE_PARALLEL)

    @property
    def clamped(self) -> bool:
        return self.model.clamped and self.release >= self.model.family.clamps_since

    @property
    def routing(self) -> Routing:
        if self.release < self.model.family.routing_since:
            return Routing.OTHER
        scaled = self.model.routing is Routing.SIGMOID_BIAS and self.model.scales_routes
        if self.model.family is MINIMAX_M3 and self.release <= 25:
            scaled = False  # It scaled its output then, not its routes.
        return Routing.OTHER if scaled and self.release <= 30 else self.model.routing

    @property
    def aiter(self) -> bool:
        return self.gpu.rocm and bool(self.serve.switch("VLLM_ROCM_USE_AITER"))

    @property
    def aiter_moe(self) -> bool:
        return self.aiter and self.serve.switch("VLLM_ROCM_USE_AITER_MOE") is not False

    @property
    def has_quark(self) -> bool:
        """MXFP4's emulation needs amd-quark, which vLLM's CUDA wheel does not bring. Whoever has
        an MXFP4 checkpoint that needs it, or asks for it, is taken to have installed it."""
        unasked = self.quant.method is Method.AT_LOAD and self.serve.moe_backend == Request.AUTO
        return self.gpu.rocm or not unasked

    @property
    def deep_gemm(self) -> bool:
        return self.serve.switch("VLLM_USE_DEEP_GEMM") is not False

    @property
    def hidden(self) -> int:
        return self.aligned.hidden if self.aligned else self.model.hidden

    @property
    def built_intermediate(self) -> int:
        """The size that the model asks for. Kimi-K3 asks for more than its checkpoint holds."""
        if self.aligned:
            return self.aligned.intermediate * self.layout.shards
        model, tp = self.model, self.layout.tp
        spared = self.layout.expert_parallel and (not self.gpu.rocm or self.release >= 35)
        if model.family is KIMI_K3 and tp > 1 and not spared:
            return max(model.intermediate, model.rank_floor * tp)
        return model.intermediate

    @property
    def shard(self) -> int:
        """The intermediate size on one rank before any backend rounds it."""
        return self.built_intermediate // self.layout.shards

    @property
    def unpadded_shard(self) -> int:
        """What vLLM records as a rank's true size, which need not be its live width."""
        if self.aligned:
            return self.shard
        widened = self.built_intermediate != self.model.intermediate
        by_tp_alone = widened and self.release < 35
        return self.model.intermediate // (self.layout.tp if by_tp_alone else self.layout.shards)

    @cached_property
    def mxfp4_oracle(self) -> Oracle:
        method, family = self.quant.method, self.model.family
        if method is Method.COMPRESSED_TENSORS:
            if self.quant.format is Format.MXFP4_A8 and self.release >= 32:
                return Oracle.DEEPSEEK
            return Oracle.GPT_OSS if self.release >= 36 else Oracle.FIXED
        if method is Method.QUARK:
            rewritten = family in (DEEPSEEK_V4, DEEPSEEK_V41) and 27 <= self.release <= 30
            return Oracle.DEEPSEEK if rewritten else Oracle.GPT_OSS
        if method is Method.AT_LOAD or (
            method is Method.NATIVE and (family is GPT_OSS or self.release <= 26)
        ):
            return Oracle.GPT_OSS
        return Oracle.DEEPSEEK
