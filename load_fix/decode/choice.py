"""Decides for each kind of layer and each batch size whether the decode kernel runs."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from moepad.load_fix.decode import forward, trials, ways
from moepad.load_fix.decode.layers import NotCoveredError, matrices_of
from moepad.load_fix.decode.trials import Timing
from moepad.load_fix.decode.ways import Kernels, ProgramTile, Way
from moepad.shared import fix_log
from moepad.shared.plan import ALIGN_SHARDS
from moepad.shared.proof_key import install_facts
from moepad.shared.settings import ALIGN

_A_WIN = 0.97
"""Of vLLM's time. Anything closer may be noise."""
_POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64)


def _kind(layer: Any) -> str:
    """All that a layer's times depend on."""
    experts, config = matrices_of(layer), layer.moe_config
    tensors = [(each.weights.shape, each.weights.dtype, each.constants()) for each in experts[:2]]
    kernel = type(layer.quant_method.moe_kernel.fused_experts).__name__
    routing = (config.num_experts, config.experts_per_token, config.in_dtype)
    return repr((tensors, experts.live, kernel, routing))


def _read(file: Path) -> list[Timing] | None:
    with suppress(OSError, ValueError, TypeError):  # it is only a cache
        return [
            Timing(
                Way(tokens, Kernels(kernels), ProgramTile(*gate_up), ProgramTile(*down)),
                float(ours),
                float(vllms),
            )
            for (tokens, kernels, gate_up, down), ours, vllms in json.loads(file.read_text())
        ]
    return None


def _timings(kind: str, layers: Sequence[Any], sizes: Sequence[int]) -> list[Timing]:
    from vllm import envs

    key = hashlib.sha256(json.dumps([kind, sizes, install_facts()]).encode()).hexdigest()
    file = Path(envs.VLLM_CACHE_ROOT, "moepad", "decode-times", f"{key}.json")
    if cached := _read(file):
        return cached
    found = [each for tokens in sizes if (each := trials.fastest(layers, tokens))]
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(found))
    return found


def _keep_vllms(why: str) -> None:
    fix_log.logger.info("moepad: %s=fast keeps vLLM's kernel for decoding: %s", ALIGN, why)


def _figures(timings: Iterable[Timing]) -> str:
    each = (f"{x.way.tokens}: {x.ours:.0f} against {x.vllms:.0f}" for x in timings)
    return f"µs for a layer, by tokens: {', '.join(each)}"


def _choose_for(kind: str, layers: Sequence[Any], sizes: Sequence[int]) -> None:
    for layer in layers:
        forward.detach(layer)
    timings = _timings(kind, layers, sizes)
    won = [each for each in timings if each.ours < _A_WIN * each.vllms]
    if not won:
        slower = f"the decode kernel is no faster here ({_figures(timings)})"
        return _keep_vllms(slower if timings else "no decode kernel runs at these sizes here")
    for each in won:
        if why := trials.disagreement(layers, each.way):
            return _keep_vllms(f"the decode kernel failed its check at {each.way.tokens}: {why}")
    effect = (
        f"{ALIGN}=fast, so the decode kernel reads {matrices_of(layers[0]).live} columns where it "
        f"is faster than vLLM's ({_figures(timings)})"
    )
    for layer in layers:
        forward.attach(layer, dict.fromkeys(sizes) | {each.way.tokens: each.way for each in won})
        fix_log.took_effect(ALIGN_SHARDS, id(layer.moe_config), effect)


def choose(layers: Iterable[Any], captured: Iterable[int] = ()) -> None:
    """For loaded RoutedExperts, and the batch sizes that will be captured in CUDA graphs."""
    sizes = sorted(size for size in captured if size <= ways.MOST_TOKENS) or _POWERS_OF_TWO
    kinds, uncovered = defaultdict(list), set()
    for layer in layers:
        try:
            kinds[_kind(layer)].append(layer)
        except NotCoveredError as error:
            uncovered.add(str(error))
    for words in sorted(uncovered):
        _keep_vllms(f"the decode kernel does not cover {words}")
    for kind, own in kinds.items():
        _choose_for(kind, own, sizes)


def force(layer: Any) -> int:
    """For a proof: uses each of the kernels that a server could, untimed and unchecked. Returns
    the most tokens that they take, or 0."""
    try:
        on_marlin = matrices_of(layer).on_marlin
    except (NotCoveredError, AttributeError):  # a server then keeps vLLM's kernel too
        return 0
    # Where two kernels suit a batch, 2 tokens take the one and 8 the other.
    few, more, most = (ways.first_ways(size, on_marlin) for size in (2, 8, ways.MOST_TOKENS))
    running = (trials.with_tiles_that_run(layer, way) for way in (few[0], more[-1], *most))
    if own := {way.tokens: way for way in running if way}:
        forward.attach(layer, own)
    return max(own, default=0)
