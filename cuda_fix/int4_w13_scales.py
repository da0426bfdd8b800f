"""int4-w13-scales: order integer experts' scales for Marlin by the matrix's own input size."""

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from moepad.shared import fix_log
from moepad.shared.fix import Fault, Fix, Function, ModelBuild, Patch
from moepad.shared.kernels import kernel_of
from moepad.shared.layers import backend_of, encoding_of, kind_of, loaded_sizes
from moepad.shared.state import state_of

if TYPE_CHECKING:
    from torch import Tensor

_UTILS = "vllm.model_executor.layers.quantization.utils.marlin_utils"


def _true_size(permute: Function, given: dict[str, Any]) -> int | None:
    """The input size that the scales imply, if vLLM orders them otherwise with the one it gave.

    Marlin has one order for a matrix of a single group and another for several. vLLM chooses from
    `size_k`, and passes a rank's intermediate size there even if the input is the hidden size.
    """
    import torch

    scales: Tensor = given["s"]
    groups, group = scales.shape[1], given["group_size"]
    if group <= 0 or (given["size_k"] > group) == (groups > 1):
        return None
    numbered = given | {"s": torch.arange(64.0, device="cpu").view(1, 1, 64), "size_n": 64}
    stock, right = permute(**numbered), permute(**numbered | {"size_k": groups * group})
    return None if torch.equal(stock, right) else int(groups * group)


def _wrap(original: Function) -> Function:
    signature = inspect.signature(original)

    def permute_scales(*args: Any, **kwargs: Any) -> Any:
        given = dict(signature.bind(*args, **kwargs).arguments)
        size = fix_log.decide(FIX.id, _true_size, original, given)
        if size is None:
            return original(*args, **kwargs)
        fix_log.took_effect(
            FIX.id,
            object(),  # this function does not see the layer
            f"Marlin's scales are ordered for {size} input columns in groups of "
            f"{given['group_size']}, not for {given['size_k']}",
        )
        return original(**given | {"size_k": size})

    return permute_scales


def _faults(build: ModelBuild) -> Iterator[Fault]:
    for layer in build.layers:
        method = layer.quant_method
        if "MARLIN" not in kernel_of(method, backend_of(layer)).name or kind_of(layer) != "int":
            continue
        finer = state_of(layer.moe_config).finer * getattr(layer, "group_size_div_factor", 1)
        group, (_, hidden, width) = encoding_of(layer).group // finer, loaded_sizes(layer)
        if group and (width > group) != (hidden > group):
            detail = f"a rank holds one group of {group}, so Marlin's scales are misordered"
            yield Fault(detail, "Add --enable-expert-parallel")


FIX = Fix(
    id="int4-w13-scales",
    symptom="GPTQ, AWQ or compressed-tensors integer experts on Marlin write wrong text with no "
    "error when a rank holds a single quantisation group",
    upstream="https://github.com/vllm-project/vllm/issues/50196",
    retirement="vLLM passes each matrix's own input size when it orders Marlin's MoE scales",
    faults=_faults,
    patches=(
        Patch(_UTILS, "marlin_moe_permute_scales", _wrap, ("s", "size_k", "size_n", "group_size")),
    ),
)
