"""Tries the decode kernels beside vLLM's, on the layers' own weights and on this GPU."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, islice, pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moepad.load_fix.decode import launch, ways
from moepad.load_fix.decode.forward import vllms_own
from moepad.load_fix.decode.layers import matrices_of
from moepad.load_fix.decode.ways import Way
from moepad.shared.fix_log import logger
from moepad.shared.layers import logical_experts

_CALLS, _REPLAYS = 12, 3
_SKEW = 0.5
"""The spread of the experts' biases that makes their loads as uneven as a trained model's."""
_LIMITS = {False: 0.02, True: 0.12}
"""How far the two may differ, by whether vLLM's kernel quantises the activations. A single
token may differ by three times as much."""
_Kernel = Callable[[Any, Tensor, Tensor, Tensor], Tensor]


class Timing(NamedTuple):
    """In microseconds for one layer."""

    way: Way
    ours: float
    vllms: float


def _ours(way: Way, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    return launch.run(matrices_of(layer), way, x, topk_weights, topk_ids)


def _batches(layer: Any, tokens: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Seeded tokens and routings. The server's own random state is left alone."""
    config, device = layer.moe_config, matrices_of(layer).w2.weights.device
    noise = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    experts = logical_experts(config)
    logits = noise(_CALLS, tokens, experts) + _SKEW * noise(_CALLS, 1, experts)
    shares, ids = logits.topk(config.experts_per_token)
    x = noise(tokens, config.hidden_dim).to(config.in_dtype)
    ids = ids.to(layer.quant_method.topk_indices_dtype or torch.int32)
    return [(x, a.float().softmax(-1), b.clone()) for a, b in zip(shares, ids, strict=True)]


def _microseconds(kernel: _Kernel, layers: Sequence[Any], batches: list[Any]) -> float:
    """In a CUDA graph that goes from layer to layer, so that no weights stay in the cache."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    kernel(layers[0], *batches[0])  # compiles
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # `torch.cuda.graph` would empty the allocator's cache each time.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for layer, batch in zip(cycle(layers), batches):
                kernel(layer, *batch)
        finally:
            graph.capture_end()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(1 + _REPLAYS)]
        for mark in marks:
            graph.replay()
            mark.record()
    stream.synchronize()
    times = (a.elapsed_time(b) for a, b in pairwise(marks))
    return float(min(times)) * 1e3 / len(batches)


def fastest(layers: Sequence[Any], tokens: int) -> Timing | None:
    """The best way for layers of one kind. None if none suits, or compiles for this GPU."""
    batches, times = _batches(layers[0], tokens), dict[Way, float]()

    def timed(way: Way) -> float:
        if way not in times:
            try:
                times[way] = _microseconds(partial(_ours, way), layers, batches)
            except Exception as error:  # Triton's, for a type or a tile that the GPU lacks
                logger.debug("moepad: the decode kernel does not run as %s: %r", way, error)
                times[way] = torch.inf
        return times[way]

    for way in ways.first_ways(tokens, matrices_of(layers[0]).on_marlin):
        for name, tiles in ways.TILES[way.kernels].items():  # which do not bear on each other
            way = min((way._replace(**{name: tile}) for tile in tiles), key=timed)  # type: ignore[arg-type]
    torch.cuda.empty_cache()  # each graph has left a pool, beside a KV cache that fills the GPU
    if min(times.values(), default=torch.inf) == torch.inf:
        return None
    best = min(times, key=timed)
    return Timing(best, times[best], _microseconds(vllms_own, layers, batches))


def with_tiles_that_run(layer: Any, way: Way) -> Way | None:
    """A GPU may lack the shared memory for some tiles, or the types for all."""
    batch = _batches(layer, way.tokens)[0]
    for tiles in product(*ways.TILES[way.kernels].values()):
        with suppress(Exception):
            _ours(own := Way(way.tokens, way.kernels, *tiles), layer, *batch)
            return own
    return None


def disagreement(layers: Sequence[Any], way: Way) -> str:
    """How the way's output differs from that of vLLM's kernel, on any layer. Empty if not."""
    batches, wrong, sizes = _batches(layers[0], way.tokens), [], []
    calls = islice(zip(cycle(layers), cycle(batches)), max(len(layers), _CALLS))
    for layer, (x, *routing) in calls:
        expected = vllms_own(layer, x.clone(), *routing).float()
        wrong.append((_ours(way, layer, x, *routing).float() - expected).norm(dim=1))
        sizes.append(expected.norm(dim=1))
    error, size = torch.cat(wrong), torch.cat(sizes)
    if not size.any() and matrices_of(layers[0]).live:
        return "vLLM's kernel gives only zeros on these weights, so nothing can be compared"
    quant = layers[0].quant_method.moe_kernel.fused_experts.quant_config
    limit = _LIMITS[quant.quant_dtype is not None]
    if error.norm() <= limit * size.norm() and (error <= 3 * limit * size).all():
        return ""
    return f"it is up to {torch.where(error == 0, 0, error / size).max():.1%} from vLLM's kernel"
