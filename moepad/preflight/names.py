"""Every name that a rule may use. A mistyped one fails mypy, and the import of its rule."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar

from moepad.preflight.releases import Span

N = TypeVar("N", bound="Name")


class Name(str, Enum):
    """Prints, compares and goes into JSON as its value."""

    def __str__(self) -> str:
        return str(self.value)

    def since(self: N, first: int) -> "Dated[N]":
        return Dated(self, Span(first=first))

    def through(self: N, last: int) -> "Dated[N]":
        return Dated(self, Span(last=last))

    def between(self: N, first: int, last: int) -> "Dated[N]":
        return Dated(self, Span(first, last))


@dataclass(frozen=True)
class Dated(Generic[N]):
    """An entry of a list that holds only in some releases."""

    name: N
    span: Span

    def __str__(self) -> str:
        return f"{self.name} ({self.span})"


Names = tuple[N | Dated[N], ...]


def listed(entries: Iterable[N | Dated[N]], release: int) -> list[N]:
    """The names that hold in `release`, in order."""
    return [
        entry.name if isinstance(entry, Dated) else entry
        for entry in entries
        if not isinstance(entry, Dated) or release in entry.span
    ]


class Chip(Name):
    SM80 = "sm80"
    SM89 = "sm89"
    SM90 = "sm90"
    SM100 = "sm100"
    SM120 = "sm120"
    GFX942 = "gfx942"
    GFX950 = "gfx950"


class Activation(Name):
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    RELU2 = "relu2"
    SITU = "situ"
    SWIGLUSTEP = "swiglustep"
    SWIGLUOAI = "swigluoai"
    SWIGLUOAI_UNINTERLEAVE = "swigluoai_uninterleave"


class Routing(Name):
    SOFTMAX = "softmax"
    GROUPED = "grouped"
    SIGMOID_BIAS = "sigmoid-bias"
    SIGMOID = "sigmoid"
    DEEPSEEK_V4 = "deepseek-v4"
    LLAMA4 = "llama4"
    OTHER = "other"


class Storage(Name):
    """How the weights are stored. vLLM has one way of choosing a backend for each."""

    BF16 = "bf16"
    FP8 = "fp8"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"
    MXFP6 = "mxfp6"
    MXFP8 = "mxfp8"
    INTEGERS = "int"
    """With 16-bit activations."""
    W8A8 = "w8a8"


class Format(Name):
    """A storage, then what sets the format apart."""

    BF16 = "bf16"
    FP8_BLOCK = "fp8-block"
    FP8_CHANNEL = "fp8-channel"
    FP8_STATIC = "fp8-static"
    FP8_DYNAMIC = "fp8-dynamic"
    FP8_REFINED = "fp8-refined"
    """No checkpoint has it: vLLM makes it from blocks that a shard cuts."""
    MXFP4 = "mxfp4"
    """With 16-bit activations."""
    MXFP4_A4 = "mxfp4-a4"
    MXFP4_A8 = "mxfp4-a8"
    NVFP4 = "nvfp4"
    NVFP4_A16 = "nvfp4-a16"
    MXFP6 = "mxfp6"
    MXFP8 = "mxfp8"
    INT4 = "int-4bit"
    INT8 = "int-8bit"
    W8A8 = "w8a8-int"

    @property
    def storage(self) -> Storage:
        return Storage(self.partition("-")[0])


class Method(Name):
    """Which of vLLM's readers takes a checkpoint."""

    NATIVE = "native"
    FP8 = "fp8"
    QUARK = "quark"
    COMPRESSED_TENSORS = "compressed-tensors"
    MODELOPT = "modelopt"
    GPTQ = "gptq"
    AWQ = "awq"
    AT_LOAD = "at-load"
    """A 16-bit checkpoint, which each rank quantises once it has its shard."""


class All2All(Name):
    """How tokens reach their experts."""

    NONE = "none"
    AG_RS = "ag_rs"
    DEEPEP_HT = "deepep_ht"
    DEEPEP_LL = "deepep_ll"
    DEEPEP_V2 = "deepep_v2"
    NIXL = "nixl"
    MORI = "mori"
    ONE_SIDED = "one_sided"
    TWO_SIDED = "two_sided"


class Request(Name):
    """The values of --moe-backend that are modelled."""

    AUTO = "auto"
    AITER = "aiter"
    AITER_TRITON_MXFP4_BF16 = "aiter_triton_mxfp4_bf16"
    B12X = "b12x"
    BATCHED_TRITON = "batched_triton"
    CUTLASS = "cutlass"
    DEEP_GEMM = "deep_gemm"
    DEEP_GEMM_MEGA_MOE = "deep_gemm_mega_moe"
    EMULATION = "emulation"
    FLASHINFER_B12X = "flashinfer_b12x"
    FLASHINFER_CUTEDSL = "flashinfer_cutedsl"
    FLASHINFER_CUTLASS = "flashinfer_cutlass"
    FLASHINFER_TRTLLM = "flashinfer_trtllm"
    HUMMING = "humming"
    MARLIN = "marlin"
    TRITON = "triton"
    TRITON_UNFUSED = "triton_unfused"


class Backend(Name):
    """The members of vLLM's enums of MoE backends, all storages together."""

    AITER = "AITER"
    AITER_MXFP4_BF16 = "AITER_MXFP4_BF16"
    AITER_MXFP4_FP8 = "AITER_MXFP4_FP8"
    AITER_MXFP4_MXFP4 = "AITER_MXFP4_MXFP4"
    AITER_MXFP4_MXFP8 = "AITER_MXFP4_MXFP8"
    AITER_MXFP8 = "AITER_MXFP8"
    AITER_TRITON_MXFP4_BF16 = "AITER_TRITON_MXFP4_BF16"
    B12X = "B12X"
    B12X_MXFP4_BF16 = "B12X_MXFP4_BF16"
    B12X_MXFP4_MXFP8 = "B12X_MXFP4_MXFP8"
    BATCHED_DEEPGEMM = "BATCHED_DEEPGEMM"
    BATCHED_MARLIN = "BATCHED_MARLIN"
    BATCHED_TRITON = "BATCHED_TRITON"
    BATCHED_VLLM_CUTLASS = "BATCHED_VLLM_CUTLASS"
    CUTLASS_MXFP4_MXFP4 = "CUTLASS_MXFP4_MXFP4"
    DEEPGEMM = "DEEPGEMM"
    DEEPGEMM_MEGA_MOE = "DEEPGEMM_MEGA_MOE"
    DEEPGEMM_MXFP4 = "DEEPGEMM_MXFP4"
    EMULATION = "EMULATION"
    FLASHINFER_B12X = "FLASHINFER_B12X"
    FLASHINFER_CUTEDSL = "FLASHINFER_CUTEDSL"
    FLASHINFER_CUTEDSL_BATCHED = "FLASHINFER_CUTEDSL_BATCHED"
    FLASHINFER_CUTLASS = "FLASHINFER_CUTLASS"
    FLASHINFER_CUTLASS_MXFP4_BF16 = "FLASHINFER_CUTLASS_MXFP4_BF16"
    FLASHINFER_CUTLASS_MXFP4_MXFP8 = "FLASHINFER_CUTLASS_MXFP4_MXFP8"
    FLASHINFER_TRTLLM = "FLASHINFER_TRTLLM"
    FLASHINFER_TRTLLM_MXFP4_BF16 = "FLASHINFER_TRTLLM_MXFP4_BF16"
    FLASHINFER_TRTLLM_MXFP4_MXFP8 = "FLASHINFER_TRTLLM_MXFP4_MXFP8"
    HUMMING = "HUMMING"
    MARLIN = "MARLIN"
    TRITON = "TRITON"
    TRITON_MXFP8 = "TRITON_MXFP8"
    TRITON_UNFUSED = "TRITON_UNFUSED"
    VLLM_CUTLASS = "VLLM_CUTLASS"


class CallStyle(Name):
    """How a backend's kernel is called."""

    MODULAR = "modular"
    MONOLITHIC = "monolithic"
    AITER = "aiter"
    """AITER's `fused_moe`, which takes pads."""


class Oracle(Name):
    """vLLM's three ways of choosing an MXFP4 backend. FIXED ends with 0.35."""

    GPT_OSS = "gpt-oss"
    DEEPSEEK = "deepseek"
    FIXED = "fixed"
