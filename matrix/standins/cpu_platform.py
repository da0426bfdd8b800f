"""The platform of a `vllm serve` on the cpu lane."""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform

from moepad.matrix.standins.platform import Pretence


class ServerPlatform(Pretence, CpuPlatform):  # type: ignore[misc]
    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        # vLLM's default on GPUs. Spawning would import vLLM again in every process.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
