"""One MoE layer on one GPU model, release and command line: what every rule is asked about."""

from dataclasses import dataclass
from functools import cached_property

from moepad.preflight.errors import NotModelledError
from moepad.preflight.families import DEEPSEEK_V4, DEEPSEEK_V41, GPT_OSS, KIMI_K3, MINIMAX_M3
from moepad.preflight.gpus import Gpu
from moepad.preflight.layout import Layout
from moepad.preflight.model import Model
from moepad.preflight.quant import Quant
from moepad.preflight.releases import listed
from moepad.preflight.serve import Serve
from moepad.preflight.text import plain

ALL2ALL = {
    "auto": "ag_rs",
    "allgather_reducescatter": "ag_rs",
    "naive": "ag_rs",
    "pplx": "ag_rs",
    "deepep_high_throughput": "deepep_ht",
    "deepep_low_latency": "deepep_ll",
    "deepep_v2": "deepep_v2",
    "nixl_ep": "nixl",
    "mori": "mori",
    "mori_high_throughput": "mori",
    "mori_low_latency": "mori",
    "flashinfer_all2allv": "two_sided",
    "flashinfer_nvlink_two_sided": "two_sided",
    "flashinfer_nvlink_one_sided": "one_sided",
}
SEQUENCE_PARALLEL = "ag_rs deepep_ht deepep_ll mori nixl one_sided@29 deepep_v2@31"
ONE_SIDED_TOP_K = (0, 1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 22)
GPUS_IN_A_NODE = 8


@dataclass(frozen=True)
class Deployment:
    model: Model
    quant: Quant
    gpu: Gpu
    release: int
    serve: Serve

    def has(self, word: str, spec: str) -> bool:
        """Whether `spec`, in the notation of `releases.listed`, holds `word` in this release."""
        return word in listed(spec, self.release)

    @property
    def layout(self) -> Layout:
        return self.serve.layout

    @cached_property
    def all2all(self) -> str:
        """How tokens reach their experts: a value of ALL2ALL, or `none`."""
        layout, asked = self.layout, self.serve.all2all_backend
        if layout.ep == 1 or not (layout.dp > 1 or (layout.pcp > 1 and self.release >= 26)):
            return "none"
        if asked not in ALL2ALL:
            raise NotModelledError(f"the all2all backend '{plain(asked)}' is not modelled")
        return "one_sided" if asked == "auto" and self._prefers_one_sided() else ALL2ALL[asked]

    def _prefers_one_sided(self) -> bool:
        one_node = self.serve.nodes == 1 and self.layout.gpus <= GPUS_IN_A_NODE
        carried = (("bf16", "native"), ("nvfp4", "modelopt"), ("nvfp4-a16", "modelopt"))
        return (
            self.release >= 35
            and self.gpu.chip == "sm100"
            and (one_node or self.gpu.name.startswith("gb"))
            and not self.serve.lora
            and self.serve.moe_backend == "auto"
            and self.model.top_k in ONE_SIDED_TOP_K
            and self.quant in (*carried, ("fp8-block", "fp8"))
        )

    @property
    def batched(self) -> bool:
        """Whether the experts get their tokens already grouped by expert."""
        return self.all2all in ("deepep_ll", "nixl") or self.serve.moe_backend == "batched_triton"

    @property
    def sequence_parallel(self) -> bool:
        shared = self.layout.tp > 1 and self.layout.dp > 1 and self.model.family.sequence_parallel
        return shared and self.has(self.all2all, SEQUENCE_PARALLEL)

    @property
    def routing(self) -> str:
        scaled = self.model.routing == "sigmoid-bias" and self.model.scales_routes
        if self.model.family is MINIMAX_M3 and self.release <= 25:
            scaled = False  # It scaled its output then, not its routes.
        return "other" if scaled and self.release <= 30 else self.model.routing

    @property
    def aiter(self) -> bool:
        return self.gpu.rocm and bool(self.serve.switch("VLLM_ROCM_USE_AITER"))

    @property
    def aiter_moe(self) -> bool:
        return self.aiter and self.serve.switch("VLLM_ROCM_USE_AITER_MOE") is not False

    @property
    def deep_gemm(self) -> bool:
        return self.serve.switch("VLLM_USE_DEEP_GEMM") is not False

    @property
    def built_intermediate(self) -> int:
        """The size that the model asks for. Kimi-K3 asks for more than its checkpoint holds."""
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
        widened = self.built_intermediate != self.model.intermediate
        by_tp_alone = widened and self.release < 35
        return self.model.intermediate // (self.layout.tp if by_tp_alone else self.layout.shards)

    @cached_property
    def mxfp4_oracle(self) -> str:
        """Which of vLLM's three ways of choosing an MXFP4 backend applies."""
        method, family = self.quant.method, self.model.family
        if method == "compressed-tensors":
            return "deepseek" if self.quant.format == "mxfp4-a8" and self.release >= 32 else "fixed"
        if method == "quark":
            rewritten = family in (DEEPSEEK_V4, DEEPSEEK_V41) and 27 <= self.release <= 30
            return "deepseek" if rewritten else "gpt-oss"
        if method == "native" and (family is GPT_OSS or self.release <= 26):
            return "gpt-oss"
        return "deepseek"
