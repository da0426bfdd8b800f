"""The platform of a `vllm serve` on the cpu lane."""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from moepad.harness import compat
from moepad.matrix.standins.platform import Pretence


class ServerPlatform(Pretence, CpuPlatform):  # type: ignore[misc]
    ray_device_key = "GPU"  # which a test's own Ray cluster declares
    device_control_env_var = "MOEPAD_STAND_IN_DEVICES"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        # A GPU platform sets this itself; some releases' experts read it even in eager mode.
        vllm_config.compilation_config.max_cudagraph_capture_size = 0
        # vLLM's default on GPUs. Spawning would import vLLM again in every process.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    @classmethod
    def get_cpu_architecture(cls) -> Any:
        """Without the V1 runner, vLLM keeps its one runner that needs no Triton from x86."""
        return super().get_cpu_architecture() if compat.has_v1_runner() else CpuArchEnum.OTHER
