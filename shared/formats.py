"""How a checkpoint stores a matrix, and the one reader of that from a layer that vLLM has built."""

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from moepad.shared.padding import MXFP4_GROUP, NVFP4_GROUP

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
Packing = Literal["plain", "gptq", "awq", "quark", "compressed-tensors"]
Kind = Literal["bf16", "fp8", "fp8-block", "mxfp8", "mxfp6", "mxfp4", "nvfp4", "int"]
"""As much of a format as a kernel's tiles depend on."""


@dataclass(frozen=True)
class Encoding:
    values: Literal["float", "fp8", "fp6", "fp4", "int"]
    group: int = 0
    """The columns that share a scale. 0: a whole row."""
    rows: int = 1
    """The rows that share a scale. 0: the whole matrix."""
    bits: int = 4
    """Of integers, as are `zeros` and `packing`."""
    zeros: bool = False
    packing: Packing = "plain"

    @property
    def kind(self) -> Kind:
        if self.values == "fp4":
            return "nvfp4" if self.group == NVFP4_GROUP else "mxfp4"
        if self.values == "fp6":
            return "mxfp6"
        if self.values == "fp8":
            return "fp8-block" if self.rows > 1 else "mxfp8" if self.group else "fp8"
        return "int" if self.values == "int" else "bf16"

    @property
    def unit(self) -> int:
        """The columns that must stay on one rank: those of a scale, or else of a packed word."""
        if self.group:
            return math.lcm(self.group, self.rows)
        return 1 if self.packing == "plain" else 32 // self.bits

    @property
    def transposed(self) -> bool:
        """Whether the checkpoint has a matrix's input dimension first."""
        return self.packing in ("gptq", "awq", "quark")

    def finer(self, times: int) -> "Encoding":
        """The same weights, with each scale repeated over that many smaller groups."""
        return replace(self, group=self.group // times)

    def __str__(self) -> str:
        if self.values == "float":
            return "unquantised"
        if self.kind in ("mxfp4", "nvfp4", "mxfp6", "mxfp8"):
            return self.kind.upper()
        scales = "per channel" if self.rows else "per tensor"
        if self.group:
            scales = f"in {'blocks' if self.rows > 1 else 'groups'} of {self.group}"
        if self.values == "fp8":
            return f"FP8 {scales}"
        packing = {"gptq": "GPTQ ", "awq": "AWQ ", "quark": "Quark "}.get(self.packing, "")
        return f"{packing}int{self.bits} {scales}" + (", asymmetric" if self.zeros else "")


FLOAT = Encoding("float")
MXFP4 = Encoding("fp4", MXFP4_GROUP)
NVFP4 = Encoding("fp4", NVFP4_GROUP)
MXFP6 = Encoding("fp6", MXFP4_GROUP)
MXFP8 = Encoding("fp8", MXFP4_GROUP)
FP8_TENSOR = Encoding("fp8", rows=0)
FP8_BLOCK = Encoding("fp8", 128, 128)
RESTORED_KINDS: tuple[Kind, ...] = ("bf16", "fp8-block")
"""Those whose converted tensors can be put back from saved shards, since no kernel holds anything
that was computed from them."""

# By vLLM's class of the quantisation method, or of its config.
_PACKINGS: dict[str, Packing] = {
    "AutoGPTQConfig": "gptq",
    "AutoAWQConfig": "awq",
    "QuarkW4A16Int4MoEMethod": "quark",
}
QUANTISED_AT_LOAD: dict[str, Kind] = {
    "Fp8OnlineMoEMethod": "fp8",
    "_Fp8OnlineMoEBase": "fp8",
    "Fp8PerBlockOnlineMoEMethod": "fp8-block",
    "Mxfp8OnlineMoEMethod": "mxfp8",
    "Mxfp4OnlineMoEMethod": "mxfp4",
    "Nvfp4OnlineMoEMethod": "nvfp4",
    "Int8OnlineMoEMethod": "int",
}
KNOWN_LOADERS = dict.fromkeys(("MoeWNA16Method", "QuarkW4A16Int4MoEMethod", "Mxfp4MoEMethod"), True)
"""Methods that put a loader of their own before the layer's, and still take equal shards."""


class ModelLoader(Enum):
    """How a model's own code gets each rank's experts out of the checkpoint."""

    COMMON = "through the layer's loader, which a plan can steer"
    WHOLE_GROUPS = "itself, between MXFP4 groups"
    AS_ALLOCATED = "itself, by the allocated size"


MODEL_LOADERS = {
    "gpt_oss": ModelLoader.WHOLE_GROUPS,
    **dict.fromkeys(("inkling_model", "inkling_mm_model", "inkling_mtp"), ModelLoader.AS_ALLOCATED),
}
"""By `model_type`."""


def by_class(table: dict[str, T], cls: type) -> T | None:
    """The entry of the nearest of vLLM's classes that `cls` is, or inherits from."""
    names = (each.__name__ for each in cls.__mro__ if each.__module__.startswith("vllm."))
    return next((table[name] for name in names if name in table), None)


def is_a(cls: type, name: str) -> bool:
    return bool(by_class({name: True}, cls))


def _setting(method: object, *names: str) -> Any:
    """Reads a setting from a quantisation method, or from the settings that it holds."""
    holders = [getattr(method, name, None) for name in ("scheme", "weight_quant", "quant_config")]
    holders.append(getattr(holders[0], "layer_config", None))  # auto-round's
    values = (getattr(holder, name, None) for holder in (method, *holders) for name in names)
    return next((value for value in values if value is not None), None)


def group_size(method: object) -> int:
    """0 if it names none."""
    size = _setting(method, "group_size")
    return max(size, 0) if isinstance(size, int) else 0


def orders_activations(method: object) -> bool:
    """Then a group's columns lie all over the matrix, and no cut keeps them together."""
    return bool(_setting(method, "actorder") == "group" or _setting(method, "desc_act"))


def weight_and_scale(tensors: dict[str, "Tensor"]) -> tuple["Tensor", "Tensor | None"]:
    """The weight and the scale of one matrix, whose `tensors` go by the end of their names."""
    weight, scale = (
        next((tensors[name] for name in names if name in tensors), None)
        for names in (
            ("qweight", "weight_packed", "weight"),
            ("scales", "weight_scale_inv", "weight_scale"),
        )
    )
    if weight is None:
        raise LookupError(f"none of {', '.join(tensors) or 'its tensors'} is a weight")
    return weight, scale


def read_encoding(
    tensors: dict[str, "Tensor"], method: object, rows: int, columns: int
) -> Encoding:
    """Of a matrix whose columns no rank cuts, from the `tensors` that `method` made for it."""
    weight, scale = weight_and_scale(tensors)
    if scale is None:
        if weight.is_floating_point() and weight.element_size() > 1:
            return FLOAT
        raise LookupError(f"{type(method).__name__} has packed weights, and no scales")
    bits, by_row = round(8 * weight.nbytes / (rows * columns)), scale.numel() // rows
    group = 2 ** round(math.log2(columns / by_row)) if by_row > 1 else 0
    height = min(by_row, 1)
    block = _setting(method, "weight_block_size", "block_structure", "fp8_block_size")
    if block and block[0] > 1 and bits == 8:
        height, group = block
    elif group and scale.element_size() == weight.element_size() == 1:
        floats: dict[int, Literal["fp4", "fp6", "fp8"]] = {4: "fp4", 6: "fp6", 8: "fp8"}
        if bits not in floats:
            raise LookupError(f"{type(method).__name__} has weights of {bits} bits")
        return Encoding(floats[bits], group)
    if weight.is_floating_point():
        return Encoding("fp8", group, height)
    packing: Packing = (
        _setting(method, "linear_quant_method")
        or by_class(_PACKINGS, type(getattr(method, "quant_config", None)))
        or by_class(_PACKINGS, type(method))
        or ("compressed-tensors" if weight.element_size() == 4 else "plain")
    )
    if packing == "plain":
        return Encoding("int", group, height, bits)
    packing = "awq" if str(packing) == "awq_marlin" else packing
    symmetric = _setting(method, "is_sym", "symmetric", "is_symmetric")
    zeros = packing == "awq" or symmetric is False or bool(_setting(method, "has_zp"))
    # Not the tensors' own: vLLM may repeat each scale over smaller groups.
    return Encoding("int", max(_setting(method, "group_size") or group, 0), 1, bits, zeros, packing)
