"""finalize-width: allocate the modular kernel's output as wide as the experts write it."""

import sys
import weakref
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from moepad.shared import fix_log
from moepad.shared.fix import Fault, Fix, Function, ModelBuild, Patch
from moepad.shared.layers import FUSED_MOE, backend_of, hidden_extent
from moepad.shared.padding import Extent, emitted_width
from moepad.shared.protocols import FusedMoEExperts, ModularKernel
from moepad.shared.signatures import wrapped
from moepad.shared.signs import Sign

if TYPE_CHECKING:
    from torch import Tensor

_KERNEL = f"{FUSED_MOE}.modular_kernel"
_EXPERTS = f"{FUSED_MOE}.experts.trtllm_mxfp4_moe"
_READS = ("self", "hidden_states")


def _has_fault(experts: FusedMoEExperts) -> bool:
    module = sys.modules.get(_EXPERTS)
    return (
        module is not None
        and isinstance(experts, module.TrtLlmMxfp4ExpertsModular)
        # The runner does not pad activations that are to be quantised (MXFP8).
        and experts.quant_config.quant_dtype is None
        # Upstream's own fix.
        and not hasattr(experts, "output_hidden_dim")
    )


def _faulty_extent(kernel: ModularKernel) -> Extent | None:
    experts = kernel.fused_experts
    return hidden_extent(experts.moe_config) if _has_fault(experts) else None


def narrow_output(kernel: ModularKernel, width: int) -> None:
    """Make one FusedMoEKernelModularImpl allocate `width` columns.

    Its `apply` allocates the output like its input, then hands the input to `_prepare`. So `apply`
    gets a view without the padding, and `_prepare` gets the padded tensor back. Resizing the
    output afterwards would work too, but would keep the padded allocation alive.
    """
    # Weak, or the kernel that a reload replaces would hold its scales until the collector runs.
    owner = weakref.proxy(kernel)
    # Micro-batch threads share this safely: they switch only from inside the stock `_prepare` on.
    padded: list[Tensor] = []

    def wrap_apply(original: Function) -> Function:
        def apply(self: Any, hidden_states: "Tensor", *args: Any, **kwargs: Any) -> Any:
            rows = hidden_states.shape[0]
            # `empty_like` would keep the padded stride of a view with one row or none.
            stride = hidden_states.stride() if rows > 1 else (width, 1)
            padded.append(hidden_states)
            return original(self, hidden_states.as_strided((rows, width), stride), *args, **kwargs)

        return apply

    def wrap_prepare(original: Function) -> Function:
        def prepare(self: Any, hidden_states: "Tensor", *args: Any, **kwargs: Any) -> Any:
            prepared = original(self, padded.pop(), *args, **kwargs)
            if prepared[0].shape[0]:
                return prepared
            # A rank that received no token skips the experts and returns a tensor like this one.
            return (prepared[0].new_empty((0, width)), *prepared[1:])

        return prepare

    kernel.apply = partial(wrapped(type(kernel).apply, _READS, wrap_apply), owner)
    kernel._prepare = partial(wrapped(type(kernel)._prepare, _READS, wrap_prepare), owner)


def _faults(build: ModelBuild) -> Iterator[Fault]:
    for layer in build.layers:
        if backend_of(layer) != "FLASHINFER_TRTLLM_MXFP4_BF16":
            continue
        experts = layer.quant_method.experts_cls
        if experts.is_monolithic() or hasattr(experts, "output_hidden_dim"):
            continue
        if (hidden := hidden_extent(layer.moe_config)).pad:
            detail = f"the experts write {hidden.live} columns into a buffer of {hidden.allocated}"
            yield Fault(detail, "Use another --moe-backend")


def _wrap_init(original: Function) -> Function:
    def init(kernel: ModularKernel, *args: Any, **kwargs: Any) -> None:
        original(kernel, *args, **kwargs)
        hidden = fix_log.decide(FIX.id, _faulty_extent, kernel)
        if hidden is None:
            return
        width = emitted_width(hidden, unpadded_output=True)
        if width < hidden.allocated:
            narrow_output(kernel, width)
            fix_log.took_effect(
                FIX.id,
                id(kernel.fused_experts.moe_config),
                f"the MoE output is {width} columns wide, as the experts write it, "
                f"not {hidden.allocated} ({type(kernel.prepare_finalize).__name__})",
            )

    return init


FIX = Fix(
    id="finalize-width",
    symptom="FLASHINFER_TRTLLM_MXFP4_BF16 crashes where it pads the hidden size: `The size of "
    "tensor a ... must match the size of tensor b`",
    upstream="https://github.com/vllm-project/vllm/issues/52051",
    retirement="vLLM sizes the modular kernel's output from the experts (0.33.0 and later)",
    faults=_faults,
    signs=(
        Sign(
            "must match the size of tensor b",
            r"\((3072|2880)\).*\((2880|3072)\)",
            r"(?s)\A(?!.*in (load_weights|weight_loader|_load_))",
        ),
        Sign(
            "must match the size of tensor b",
            after=r"(?s)in _finalize.*(topk_weight_and_reduce|prepare_finalize)",
        ),
        Sign("output shape is expected to match", after=r"in _?finalize"),
        Sign("assert output.shape == output_shape", after=r"in _?finalize"),
    ),
    patches=(
        Patch(_KERNEL, "FusedMoEKernelModularImpl.apply", None, _READS),
        Patch(_KERNEL, "FusedMoEKernelModularImpl._prepare", None, _READS),
        Patch(_EXPERTS, "TrtLlmMxfp4ExpertsModular.workspace_shapes"),
        Patch(_KERNEL, "FusedMoEKernelModularImpl.__init__", _wrap_init),
    ),
)
