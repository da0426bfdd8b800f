"""What the fixes read on vLLM's objects, under vLLM's own names. Nothing checks these at run time:
a field that a release has renamed is caught by `fix_log.decide`.
"""

from collections.abc import Iterator
from enum import Enum
from typing import TYPE_CHECKING, Protocol

from moepad.shared.fix import Function

if TYPE_CHECKING:
    from torch import Tensor


class MoEConfig(Protocol):
    """FusedMoEConfig. A layer keeps its config for life, so our state rides on it."""

    activation: Enum
    has_bias: bool
    is_act_and_mul: bool
    is_lora_enabled: bool
    num_experts: int
    num_local_experts: int
    intermediate_size: int
    hidden_dim: int
    hidden_dim_unpadded: int
    intermediate_size_per_partition: int
    intermediate_size_per_partition_unpadded: int
    tp_size: int
    tp_rank: int
    ep_size: int


class CheckpointConfig(Protocol):
    """QuantizationConfig: how the whole checkpoint is stored."""

    def get_name(self) -> str: ...


class QuantMethod(Protocol):
    """FusedMoEMethodBase: creates one layer's weights, and converts them for the kernel."""

    process_weights_after_loading: Function


class RoutedExperts(Protocol):
    """The module that owns and loads the experts' weights."""

    moe_config: MoEConfig
    layer_name: str
    quant_config: CheckpointConfig | None
    quant_method: QuantMethod
    weight_loader: Function
    _load_w2: Function

    def parameters(self, recurse: bool = True) -> Iterator["Tensor"]: ...

    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, "Tensor"]]: ...


class KernelQuantConfig(Protocol):
    """FusedMoEQuantConfig: what one layer's kernel is to compute in."""

    quant_dtype: object
    use_mxfp4_w4a16: bool
    use_mxfp4_w4a4: bool
    w1_bias: "Tensor | None"


class FusedMoEExperts(Protocol):
    """FusedMoEExperts: a backend's kernel. Every load and reload builds a new one."""

    moe_config: MoEConfig
    quant_config: KernelQuantConfig
    apply: Function


class ModularKernel(Protocol):
    """FusedMoEKernelModularImpl."""

    fused_experts: FusedMoEExperts
    prepare_finalize: object
    apply: Function
    _prepare: Function


class Runner(Protocol):
    routed_experts: RoutedExperts


class LoraLayer(Protocol):
    """FusedMoEWithLoRA."""

    base_layer: Runner
    moe_config: MoEConfig
