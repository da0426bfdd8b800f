"""What the decode kernels share.

A *pair* is one token with one of its experts, numbered as in the flattened `topk_ids`. A matrix
reaches a kernel as its weights, its scales, and the constants of `matrices.Matrix.constants`.
"""

from collections.abc import Callable
from typing import Any

from vllm.triton_utils import tl, triton

Jit = Callable[[Callable[..., Any]], Any]
jit: Jit = triton.jit


@jit
def local_experts(
    ids: tl.tensor, expert_map: tl.tensor, pairs: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """-1 for a padding token, and for an expert of another rank."""
    experts = tl.load(ids + pairs, mask=exists, other=-1).to(tl.int32)
    if expert_map is not None:
        experts = tl.load(expert_map + experts, mask=experts >= 0, other=-1).to(tl.int32)
    return experts


@jit
def below(places: tl.tensor, END: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """A mask, which the compiler drops where no tile reaches past the end."""
    return tl.full(places.shape, True, tl.int1) if END % STEP == 0 else places < END


@jit
def silu_and_mul(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up
