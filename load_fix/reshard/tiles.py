"""Hands Triton the tilings of `shared/tilings.py`, for the layers that `fast` has asked them for.

Any tiling gives the right result, as long as both GEMMs have the same rows in a tile.
"""

import functools
import os
from typing import Any, NamedTuple

from moepad.shared import fix_log
from moepad.shared.fix import Function, Patch
from moepad.shared.layers import FUSED_MOE
from moepad.shared.patching import Hooks
from moepad.shared.plan import ALIGN_SHARDS
from moepad.shared.protocols import MoEConfig
from moepad.shared.settings import ALIGN
from moepad.shared.tilings import Tiling, tilings


class _Asked(NamedTuple):
    share: float
    """Of all experts, those on this rank."""
    waiting: list[int]
    """The layers that have not run yet."""


wanted: dict[tuple[int, ...], _Asked] = {}
"""By the shape of `w2`, then the block."""


class _Both(dict[str, int]):
    """vLLM's config for the first GEMM, which carries that for the second."""

    w2_shape: Any
    second: dict[str, int]


def as_config(tiling: Tiling, block: int) -> dict[str, int]:
    sizes = {"BLOCK_SIZE_M": tiling.rows, "BLOCK_SIZE_N": tiling.columns, "BLOCK_SIZE_K": block}
    return sizes | {"GROUP_SIZE_M": 1, "SPLIT_K": 1, "num_warps": 4, "num_stages": tiling.stages}


def _wrap_choice(original: Function) -> Function:
    def choose(
        w1_shape: Any, w2_shape: Any, top_k: int, dtype: str, M: int, block_shape: Any = None,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        block, (experts, _, width) = block_shape[0] if block_shape else 0, w2_shape
        asked = wanted.get((*w2_shape, block))
        pair = asked and tilings(block, experts, width, M * top_k * asked.share)
        if not (asked and pair):
            return original(w1_shape, w2_shape, top_k, dtype, M, block_shape, *args, **kwargs)
        effect = f"{ALIGN}=fast, so Triton has tiles for {width} columns in blocks of {block}"
        while asked.waiting:
            fix_log.took_effect(ALIGN_SHARDS, asked.waiting.pop(), effect)
        both = _Both(as_config(pair[0], block))
        both.w2_shape, both.second = w2_shape, as_config(pair[1], block)
        return both

    return choose


def _wrap_launch(original: Function) -> Function:
    def launch(A: Any, B: Any, *args: Any, **kwargs: Any) -> Any:
        own = (x.second if isinstance(x, _Both) and B.shape == x.w2_shape else x for x in args)
        return original(A, B, *own, **kwargs)

    return launch


_TRITON = f"{FUSED_MOE}.fused_moe"
_CHOICE = ("w1_shape", "w2_shape", "top_k", "dtype", "M", "block_shape")
_PATCHES = (
    Patch(_TRITON, "try_get_optimal_moe_config", _wrap_choice, _CHOICE),
    Patch(_TRITON, "invoke_fused_moe_triton_kernel", _wrap_launch, ("A", "B")),
)


@functools.cache
def _install() -> None:
    """Only now, so that no other server runs these wrappers."""
    words = "moepad: Triton keeps vLLM's own tiles: %s"
    Hooks(_PATCHES, functools.partial(fix_log.logger.warning, words)).start()


def on_hopper() -> bool:
    from vllm.platforms import current_platform

    return bool(current_platform.is_cuda() and current_platform.is_device_capability(90))


def ask_for(config: MoEConfig, block: int) -> None:
    """The operator's own tuning stands, and so do the tiles that batch invariance and LoRA need."""
    from vllm import envs

    if os.environ.get("VLLM_TUNED_CONFIG_FOLDER") or envs.VLLM_BATCH_INVARIANT:
        return
    if not config.is_lora_enabled:
        _install()
        shape = (
            config.num_local_experts,
            config.hidden_dim,
            config.intermediate_size_per_partition,
        )
        new = _Asked(config.num_local_experts / config.num_experts, [])
        wanted.setdefault((*shape, block), new).waiting.append(id(config))
