"""What a step waits for: the slowest rank of one layer on real kernels, however it is spread."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from moepad.harness import configure, modes
from moepad.harness.experts import load_tensor
from moepad.harness.lanes import Lane
from moepad.harness.oracle import checkpoint, weights
from moepad.harness.spec import Case
from moepad.harness.turns import Turns
from moepad.load_fix.reshard import tiles
from moepad.matrix.job import Job
from moepad.matrix.worker import engine
from moepad.matrix.worker.layer import CaseLayer
from moepad.matrix.worker.observe import started
from moepad.shared import fix_log
from moepad.shared.kernels import kernel_of
from moepad.shared.layers import backend_of
from moepad.shared.plan import ALIGN_SHARDS
from tools.bench import cold, routing, tuning
from tools.bench.layouts import DECODE, PROFILED, TOKENS, TimedLayer
from tools.bench.sharing import alone, forget_the_users_settings, kernel_name, wait_for_all

DRAWS, ROUNDS = 10, 3
SKEWS = {"": routing.SKEW, "uniform_": 0.0}
"""By how their fields begin."""


def _fresh(*inputs: torch.Tensor) -> list[torch.Tensor]:
    """Written by a kernel, and so in the cache, as after the layer before."""
    return [each * 1 for each in inputs]


class FullestRank:
    """Rank 0 of a layer. Under EP it stands for each rank in turn, by a shift of the routing.

    Every expert has the same weights, which a kernel cannot tell.
    """

    def __init__(self, case: Case, folder: Path, device: torch.device, tuned: bool = False) -> None:
        """`tuned` gives it the tiles of `fast`, which the plugin would not."""
        self.tiles: dict[Any, Any] = {}
        self.case, self._config = case, engine.case_config(case, 0, folder)
        self._turns = Turns(self._config, device, case.tp)
        expert = weights.with_lowest_code(weights.expert(case.experts, 0)).to(device)
        fix_log.begin_engine()
        with self._current():
            self.layer = CaseLayer(case.experts, self._config, device)
            self._held = self.layer.experts.moe_config.num_local_experts
            for name, shard_id, tensor in checkpoint.expert_tensors(expert):
                for index in range(self._held):
                    load_tensor(self.layer.experts, name, shard_id, index, tensor)
            self.layer.process()
            if tuned:
                tiles.ask_for(self.layer.experts.moe_config, case.experts.encoding.unit)
        experts = self.layer.experts
        experts.moe_config.skip_final_all_reduce = True
        self.effects = list(fix_log.engine.fixes[ALIGN_SHARDS].effects)
        self.facts: dict[str, Any] = {
            "kernels": self.layer.kernel().partition(",")[0],
            "backends": kernel_of(experts.quant_method, backend_of(experts)).name,
            "widths": experts.moe_config.intermediate_size_per_partition,
            "bytes": sum(each.nbytes for each in experts.parameters()),
        }

    @contextmanager
    def _current(self) -> Iterator[None]:
        from vllm.config import set_current_vllm_config

        with (
            mock.patch.dict(os.environ, self.case.env),
            mock.patch.object(tiles, "wanted", self.tiles),
            set_current_vllm_config(self._config),
            self._turns.rank(0),
        ):
            yield

    def __call__(self, states: torch.Tensor, logits: torch.Tensor) -> Any:
        with self._current(), modes.step(self.layer, (len(states),)):
            return self.layer.runner(*_fresh(states, logits))

    def choose_decode_kernel(self, cache: Path) -> None:
        """As a server does when it starts, with `cache` as vLLM's."""
        from moepad.load_fix.decode import choice

        with self._current(), mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(cache)):
            choice.choose([self.layer.experts], DECODE)

    def on_each_rank(self, draws: torch.Tensor) -> torch.Tensor:
        """Router logits by draw, then by rank."""
        firsts = range(0, draws.shape[-1], self._held)
        return torch.stack([draws.roll(-first, -1) for first in firsts], 1)

    def bytes_read(self, draws: torch.Tensor) -> float:
        """The weights of the experts that get a token, on the rank that has most of them."""
        chosen = draws.topk(self.case.experts.top_k).indices.flatten(1)
        used = torch.zeros_like(draws[:, 0]).scatter_(1, chosen, 1).float()
        most = used.unflatten(1, (-1, self._held)).sum(-1).amax(-1).mean()
        return float(most * self.facts["bytes"] / self._held)


class TimedBatch:
    """One number of tokens, with a graph for each variant."""

    def __init__(
        self, ranks: dict[str, FullestRank], graphs: cold.ColdGraphs, tokens: int, tune: bool = True
    ) -> None:
        layer = ranks["ep"].layer
        self._ranks = ranks | {"tuned": ranks["default"]}
        given = [part.to(layer.device) for part in weights.inputs(layer.spec, tokens, 0, 0)]
        self._states, self._logits = given
        for rank in ranks.values():
            rank(*given)
        self._idle = graphs.capture(lambda: _fresh(*given))
        self.graphs = {
            name: graphs.capture(lambda rank=rank: rank(*given))  # type: ignore[misc]
            for name, rank in ranks.items()
        }
        stock = ranks["default"]
        tunable = tune and stock.facts["backends"] == "TRITON" and not stock.effects
        self._tilings = tuning.capture(graphs, lambda: stock(*given), tokens) if tunable else []
        self.draws = {
            prefix: routing.logits(DRAWS, tokens, layer.spec.count, skew).to(self._logits)
            for prefix, skew in SKEWS.items()
        }

    def slowest(self, draws: torch.Tensor) -> dict[str, float]:
        """The mean over the draws, of the slowest rank's median over alternating rounds."""
        graphs = dict(self.graphs)
        if self._tilings:
            graphs["tuned"] = min(
                (graphs["default"], *self._tilings),
                key=lambda graph: float(cold.microseconds(graph, self._logits, list(draws)).mean()),
            )
        rounds: dict[str, list[torch.Tensor]] = {name: [] for name in graphs}
        for _ in range(ROUNDS):
            idle = cold.microseconds(self._idle, self._logits, list(draws)).median()
            for name, graph in graphs.items():
                each = list(self._ranks[name].on_each_rank(draws).flatten(0, 1))
                times = cold.microseconds(graph, self._logits, each) - idle
                rounds[name].append(times.view(DRAWS, -1))
        return {
            name: float(torch.stack(times).median(0).values.amax(1).mean())
            for name, times in rounds.items()
        }

    def profile(self, name: str) -> dict[str, float]:
        """Microseconds in each kernel on rank 0, with skewed routing."""
        draws, spent = list(self.draws[""]), []
        for graph in (self._idle, self.graphs[name]):
            with _profiler() as profiler:
                cold.microseconds(graph, self._logits, draws)
            spent.append(defaultdict[str, float](float))
            for event in profiler.events():
                if event.device_type.name == "CUDA":
                    spent[-1][kernel_name(event.name)] += event.device_time / (DRAWS + 1)
        own = {kernel: us - spent[0][kernel] for kernel, us in spent[1].items()}
        return {kernel: round(us, 1) for kernel, us in own.items() if us >= 0.5}


def _profiler() -> Any:
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])


def _build(layout: TimedLayer, folder: Path, device: torch.device) -> dict[str, FullestRank]:
    """Each runs the largest batch, since a graph keeps the address of vLLM's growing workspace."""
    ranks: dict[str, FullestRank] = {}
    for name, case in layout.variants().items():
        rank = FullestRank(
            case, folder / name, device, (name, case.backend) == ("hybrid", "triton")
        )
        if name == "fast" and not rank.tiles and rank.effects == ranks["default"].effects:
            continue
        inputs = weights.inputs(case.experts, max(TOKENS), 0, 0)
        # The driver may compile Marlin at first use, which one process can do for all.
        with (
            alone(folder.with_name(layout.quant)) if layout.marlin and not ranks else nullcontext()
        ):
            rank(*(part.to(device) for part in inputs))
        ranks[name] = rank
    return ranks


def _by_variant(ranks: dict[str, FullestRank], values: dict[str, Any]) -> dict[str, Any]:
    """One rank is several variants where the plugin leaves it alone, or it has no tiles to tune."""
    own = values["default"]
    stock = None if ranks["default"].effects else own
    return {"stock": stock, "tuned": stock, "fast": own} | values


def _measure(
    ranks: dict[str, FullestRank], batches: dict[int, TimedBatch], device: torch.device
) -> dict[str, Any]:
    bandwidth = cold.bytes_per_microsecond(device)
    torch.cuda.empty_cache()
    found: dict[str, Any] = defaultdict(dict, bytes_per_us=round(bandwidth))
    for tokens, batch in batches.items():
        for prefix, draws in batch.draws.items():
            floors = {name: rank.bytes_read(draws) / bandwidth for name, rank in ranks.items()}
            for key, times in (("us", batch.slowest(draws)), ("floor_us", floors)):
                rounded = {name: round(us, 1) for name, us in times.items()}
                found[prefix + key][str(tokens)] = _by_variant(ranks, rounded)
    return dict(found)


@contextmanager
def on_a_device(layout: TimedLayer, lane: Lane, folder: Path) -> Iterator[torch.device]:
    """Starts this process as the install that the layout is timed on."""
    forget_the_users_settings()
    if layout.hides_humming:
        configure.hide_humming()
    with started(Job(layout.case, lane, in_turn=True), 0, folder) as (_, device):
        yield device


def time_layer(rank: int, folder: Path, layouts: list[TimedLayer], lane: Lane) -> dict[str, Any]:
    """Each process compiles for its own layout, side by side. Then they are timed one at a time."""
    layout, own = layouts[rank], folder / str(rank)
    with on_a_device(layout, lane, own) as device:
        ranks, graphs = _build(layout, own, device), cold.ColdGraphs(device)
        batches = {tokens: TimedBatch(ranks, graphs, tokens) for tokens in TOKENS}
        wait_for_all(rank, folder, len(layouts))
        with alone(folder / "gpu"):
            found = _measure(ranks, batches, device)
        if "fast" in ranks:
            with _profiler():  # its start is slow, and needs no turn
                pass
            with alone(folder / "gpu"):
                found["profile"] = [batches[tokens].profile("fast") for tokens in PROFILED]
    for key in ranks["ep"].facts:
        found[key] = _by_variant(ranks, {name: each.facts[key] for name, each in ranks.items()})
    return {
        "model": layout.model,
        "layer": list(layout.layer),
        "marlin": layout.marlin,
        "acts": "fast" in ranks,
    } | found
