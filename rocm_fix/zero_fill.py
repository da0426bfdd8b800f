"""Checks that MXFP4 experts' intermediate padding is zero, reading nothing but the padding."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from moepad.shared.padding import MXFP4_GROUP, Extent

if TYPE_CHECKING:
    from torch import Tensor

_NAN_SCALE = 0xFF


def _padding(
    tensors: Mapping[str, "Tensor"], extent: Extent, interleaved: bool
) -> Iterator[tuple[str, "Tensor"]]:
    for name in ("w13_weight", "w13_weight_scale", "w13_bias"):
        if (tensor := tensors.get(name)) is not None:
            if interleaved:
                yield name, tensor.detach()[:, 2 * extent.live :]
            else:
                yield (
                    name,
                    tensor.detach().unflatten(1, (-1, extent.allocated))[:, :, extent.live :],
                )
    for name, columns in (("w2_weight", 2), ("w2_weight_scale", MXFP4_GROUP)):
        # A few bytes a row: gathering them first is twice as fast as reducing them in place.
        yield name, tensors[name].detach()[..., -(-extent.live // columns) :].contiguous()


def dirty_tensors(
    tensors: Mapping[str, "Tensor"], extent: Extent, *, interleaved: bool
) -> list[str]:
    """The names whose padding is not clean, given the tensors as loaded, before any shuffle.

    Clean weights and biases are zero. A scale of zero weights may be anything but NaN, since
    Quark fills them with 1.
    """
    import torch

    names, flags = [], []
    for name, padding in _padding(tensors, extent, interleaved):
        if not padding.numel():
            continue
        names.append(name)
        if name.endswith("bias"):
            flags.append(padding.any())
        elif name.endswith("scale"):
            flags.append(padding.view(torch.uint8).amax() == _NAN_SCALE)
        else:
            flags.append(padding.view(torch.uint8).amax() != 0)
    if not names:
        return []
    found = torch.stack(flags).tolist()  # the layer's one wait for the device
    return [name for name, dirty in zip(names, found, strict=True) if dirty]
