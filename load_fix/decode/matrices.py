"""A layer's experts as the decode kernels read them: vLLM's own tensors, and no copy."""

from typing import NamedTuple

from torch import Tensor


class Matrix(NamedTuple):
    weights: Tensor
    """By expert, row and column, or as Marlin has packed them."""
    scales: Tensor | None = None
    """By expert, and by row and column of blocks. An axis along which they do not change has a
    stride of 0."""
    block: tuple[int, int] = (1, 0)
    """The rows and the columns that share a scale. 0 columns are all of them."""
    zeros: Tensor | None = None
    """Marlin's zero points."""

    def constants(self) -> dict[str, int]:
        steps = (0, 0, 0) if self.scales is None else self.scales.stride()
        return {
            "EXPERT_STEP": self.weights.stride(0),
            "ROW_STEP": self.weights.stride(1),
            "SCALE_EXPERT_STEP": steps[0],
            "SCALE_ROW_STEP": steps[1],
            "SCALE_COLUMN_STEP": steps[2],
            "BLOCK_ROWS": self.block[0],
            "BLOCK_COLUMNS": self.block[1],
        }


class Matrices(NamedTuple):
    w13: Matrix
    w2: Matrix
    live: int
    """The intermediate columns that hold the checkpoint's. The padding after them is not read."""
    up_first: bool = False
    """Whether `w13` has the up rows before the gate rows, as FlashInfer does."""
    expert_map: Tensor | None = None

    @property
    def on_marlin(self) -> bool:
        return not self.w13.weights.is_floating_point()

    def first_rows(self) -> dict[str, int]:
        half = self.w13.weights.shape[1] // 2
        return {"GATE": half * self.up_first, "UP": half * (not self.up_first)}
