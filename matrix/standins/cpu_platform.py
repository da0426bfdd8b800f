"""The platform of a `vllm serve` on the cpu lane."""

from vllm.platforms.cpu import CpuPlatform

from moepad.matrix.standins.platform import Pretence


class ServerPlatform(Pretence, CpuPlatform):  # type: ignore[misc]
    pass
