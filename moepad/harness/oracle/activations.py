"""The activations that the reference knows, under vLLM's names."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

_PLAIN: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}
_UNGATED = "_no_mul"


@dataclass(frozen=True)
class ReferenceActivation:
    name: str = "silu"
    limit: float = math.inf
    alpha: float = 1.0
    beta: float = 0.0
    situ: tuple[float | None, float | None] = (None, None)
    """The caps on gate and up."""

    @property
    def gated(self) -> bool:
        return not self.name.endswith(_UNGATED)

    @property
    def known(self) -> bool:
        return self.name.removesuffix(_UNGATED) in (*_PLAIN, "swigluoai_uninterleave", "situ")

    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if not self.gated:
            return _PLAIN[self.name.removesuffix(_UNGATED)](up)
        if self.name == "situ":
            soft_gate, soft_up = (
                cap * torch.tanh(x / cap) if cap else x
                for x, cap in zip((gate, up), self.situ, strict=True)
            )
            return soft_gate * torch.sigmoid(gate) * soft_up
        if self.name not in ("silu", "swigluoai_uninterleave"):
            return _PLAIN[self.name](gate) * up
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.beta)


GPT_OSS = ReferenceActivation("swigluoai_uninterleave", 7.0, 1.702, 1.0)
