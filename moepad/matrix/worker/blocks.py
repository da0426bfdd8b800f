"""The parts that need no whole model around them, made of vLLM's own layers."""

from importlib import import_module
from typing import Any
from unittest import mock

import torch

from moepad.harness import compat
from moepad.harness.oracle import weights
from moepad.matrix.standins import aiter_collectives
from moepad.shared.patching import module_exists

_KIMI_RUNNER = "vllm.models.kimi_k3.nvidia.latent_moe_runner"
_FUSIONS = "vllm.compilation.passes.fusion.allreduce_rms_fusion"
_LATENT = 128
LORA_RANK = 8


class _UpProjection(torch.nn.Module):
    """What Kimi-K3's runner asks of the model: its `norm` and its `up_proj`."""

    def __init__(self, hidden: int) -> None:
        from vllm.model_executor.layers.linear import ReplicatedLinear

        super().__init__()
        self.norm, self.up_proj = None, ReplicatedLinear(_LATENT, hidden, False, return_bias=False)

    def forward(self, latent: torch.Tensor) -> Any:
        return self.up_proj(latent)


class LatentMoE(torch.nn.Module):
    """Experts in a narrower space than the hidden states, beside a shared one, as in Kimi-K3."""

    def __init__(self, config: Any) -> None:
        from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP
        from vllm.platforms import current_platform

        super().__init__()
        text = config.model_config.hf_text_config
        self._experts = text.num_experts
        # A release that lacks this runner lacks its fault, and runs the block on the plain one.
        kimis = module_exists(_KIMI_RUNNER) and import_module(_KIMI_RUNNER).LatentMoERunner
        # As on Hopper: the decode kernel of a B200 cannot be made here.
        with mock.patch.object(current_platform, "is_device_capability_family", return_value=False):
            self.experts = compat.layer_factory()(
                num_experts=text.num_experts,
                top_k=text.num_experts_per_tok,
                hidden_size=_LATENT,
                intermediate_size=text.moe_intermediate_size,
                prefix="experts",
                shared_experts=Qwen3MoeMLP(
                    text.hidden_size, text.intermediate_size, "silu", reduce_results=False
                ),
                routed_input_transform=lambda states: 2 * states[:, :_LATENT],
                routed_output_transform=_UpProjection(text.hidden_size),
                runner_cls=kimis or None,
            )

    def forward(self, states: torch.Tensor) -> Any:
        return self.experts(states, states[:, : self._experts].contiguous())


class AdaptedProjection(torch.nn.Module):
    """What a LoRA adapter adds to a merged layer that is one matrix, as in Qwen3-Next."""

    def __init__(self, config: Any) -> None:
        from vllm.model_executor.layers.linear import MergedColumnParallelLinear

        super().__init__()
        self._lora, text = config.lora_config, config.model_config.hf_text_config
        self.in_proj_qkvz = MergedColumnParallelLinear(
            text.hidden_size, [text.intermediate_size], False, prefix="in_proj_qkvz"
        )

    def forward(self, states: torch.Tensor) -> Any:
        from vllm.distributed import tensor_model_parallel_all_gather
        from vllm.lora.layers import ColumnParallelLinearWithLoRA

        linear = self.in_proj_qkvz
        adapted = ColumnParallelLinearWithLoRA(linear)
        adapted.create_lora_weights(1, self._lora)
        shapes = ((LORA_RANK, linear.input_size), (linear.output_size, LORA_RANK))
        adapted.set_lora(0, *(weights.normal(*shape, seed=1) for shape in shapes))
        a, b = adapted.lora_a_stacked[0][0, 0], adapted.lora_b_stacked[0][0, 0]
        return tensor_model_parallel_all_gather(states @ a.T @ b.T)


class AllReduceAndNorm(torch.nn.Module):
    """A projection that TP cuts and the norm after it, fused if vLLM's pass for AITER would."""

    def __init__(self, config: Any) -> None:
        from vllm.model_executor.layers.linear import RowParallelLinear

        super().__init__()
        text = config.model_config.hf_text_config
        self.down_proj = RowParallelLinear(
            text.intermediate_size, text.hidden_size, False, False, reduce_results=False
        )
        self._fused = self.down_proj.tp_size > 1 and _would_fuse(config)

    def forward(self, states: torch.Tensor) -> Any:
        from vllm import _aiter_ops
        from vllm.distributed import tensor_model_parallel_all_reduce

        own = self.down_proj(states[:, : self.down_proj.input_size])[0]
        if self._fused:
            residual, weight = torch.zeros_like(own), own.new_ones(own.shape[1])
            fused = _aiter_ops._rocm_aiter_fused_allreduce_rmsnorm_impl
            return fused(own, residual, weight, 1e-6)[0]
        total = tensor_model_parallel_all_reduce(own)
        return torch.nn.functional.rms_norm(total, total.shape[1:], eps=1e-6)


def _would_fuse(config: Any) -> bool:
    """Gives this rank's TP group the all-reduces that vLLM makes for a GPU, and asks the pass."""
    from vllm.distributed import get_tp_group
    from vllm.distributed.device_communicators import cuda_communicator, pynccl

    aiter_collectives.install()
    group = get_tp_group()

    def as_the_group(communicator: Any, *_: Any, **__: Any) -> None:
        vars(communicator).update(vars(group), use_all2all=False, unique_name="tp:0")

    with (
        mock.patch.object(cuda_communicator.DeviceCommunicatorBase, "__init__", as_the_group),
        mock.patch.object(pynccl, "PyNcclCommunicator"),
    ):
        made = cuda_communicator.CudaCommunicator(group.cpu_group, unique_name="tp:0")
    for name in {"ca_comm", "aiter_ar_comm"} & vars(made).keys():
        setattr(group.device_communicator, name, getattr(made, name))
    # Its patterns name compiled ops, and only whether it would apply them matters.
    with mock.patch.object(torch.ops, "_C"):
        fusion = import_module(_FUSIONS).RocmAiterAllReduceFusionPass
        with mock.patch.object(fusion, "register"):
            return not fusion(config).disabled
