"""A vLLM platform that is a B200 or an MI355X to the MoE code, and to nothing else."""

import sys
from typing import Any

import torch
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

from moepad.shared.layers import FUSED_MOE

_MOE_CODE = (
    FUSED_MOE,
    "vllm.model_executor.layers.quantization",
    "vllm._aiter_ops",
    "moepad.guard",
    "moepad.rocm_fix",
)

# No case uses these. Importing the first starts compilers in the background, and some versions of
# the second cannot be imported on Python 3.11.
for _unused in ("humming", "flashinfer.comm"):
    sys.modules.setdefault(_unused, None)  # type: ignore[arg-type]


class Pretence:
    """So vLLM's own oracles choose the backend and the padding, while the rest of vLLM, which would
    reach for the vendor's compiled ops, sees the real device."""

    vendor = ""

    def _answer(self, question: str, *vendors: str) -> bool:
        caller = sys._getframe(2)
        in_moe_code = caller.f_globals.get("__name__", "").startswith(_MOE_CODE)
        # A module that asks while it is being imported is about to import compiled ops.
        if Pretence.vendor and in_moe_code and caller.f_code.co_name != "<module>":
            return Pretence.vendor in vendors
        return bool(getattr(super(), question)())

    def is_cuda(self) -> bool:
        return self._answer("is_cuda", "nvidia")

    def is_rocm(self) -> bool:
        return self._answer("is_rocm", "amd")

    def is_cuda_alike(self) -> bool:
        return self._answer("is_cuda_alike", "nvidia", "amd")

    def is_cpu(self) -> bool:
        return self._answer("is_cpu")

    def is_out_of_tree(self) -> bool:
        """vLLM would leave unquantised experts to an out-of-tree platform's own kernel."""
        chooses_kernel = sys._getframe(1).f_globals["__name__"].endswith("oracle.unquantized")
        return not chooses_kernel and bool(super().is_out_of_tree())  # type: ignore[misc]

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        capabilities = {"nvidia": DeviceCapability(10, 0), "amd": DeviceCapability(9, 5)}
        return capabilities.get(Pretence.vendor)

    @classmethod
    def supports_mx(cls) -> bool:
        return Pretence.vendor == "amd"

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 128

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "moepad.matrix.standins.communicator.GlooCommunicator"


class LayerPlatform(Pretence, Platform):  # type: ignore[misc]
    """The platform for layers on the CPU. A platform that called itself the CPU would bypass
    `moe_forward`."""

    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        """Only ever constructed, as part of the gpt-oss model whose loader the cases use."""
        return "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        """Only ever constructed too, with the LoRA layers around a model."""
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        pass


class GpuLayerPlatform(LayerPlatform):
    device_name = "cuda"
    device_type = "cuda"
    dispatch_key = "CUDA"
