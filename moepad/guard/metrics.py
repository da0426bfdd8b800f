"""Adds the workers' statuses to vLLM's own `/metrics`.

A stat logger plugin would turn vLLM's statistics on, and run for every step. Instead each API
server asks its engines when it is scraped, so that all of them give the same answer.
"""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from moepad.shared import fix_log, gauges
from moepad.shared.fix import Function, Patch
from moepad.shared.worker_rpc import METHOD

PATIENCE = 2.0
"""Seconds that a scrape waits for a busy engine, before it takes that engine's last answer."""
FIRST_PATIENCE = 5.0
"""For an engine that has none. Prometheus gives up on a scrape after ten."""


class Collector:
    def __init__(self) -> None:
        self._model_name, self._expected, self._first = "", 0, 0
        self._answers: dict[bytes, list[gauges.Worker]] = {}
        self._calls: dict[bytes, asyncio.Task[None]] = {}

    async def _ask(self, client: Any, engine: bytes) -> None:
        try:
            self._answers[engine] = await client._call_utility_async(METHOD, engine=engine)
        except Exception:
            fix_log.logger.debug("moepad: an engine gave no status", exc_info=True)
            self._answers.pop(engine, None)

    async def refresh(self, llm: Any) -> None:
        config, client = llm.vllm_config, llm.engine_core
        self._model_name = config.model_config.served_model_name
        engines, parallel = list(client.core_engines), config.parallel_config
        # A dense model's engines behind other API servers have no part in this one's answers.
        count = parallel.data_parallel_size if config.model_config.is_moe else len(engines)
        self._first = int.from_bytes(engines[0], "little")
        self._expected = count * parallel.world_size
        self._answers = {key: self._answers[key] for key in engines if key in self._answers}
        for engine in engines:
            if engine not in self._calls or self._calls[engine].done():
                self._calls[engine] = asyncio.create_task(self._ask(client, engine))
        patience = PATIENCE if len(self._answers) == len(engines) else FIRST_PATIENCE
        await asyncio.wait([self._calls[engine] for engine in engines], timeout=patience)

    def _workers(self) -> list[gauges.Worker]:
        answers = []
        for engine, statuses in list(self._answers.items()):
            for status in statuses:
                # To itself, each DP engine of a dense model is the only one.
                index = int.from_bytes(engine, "little")
                ahead = (
                    (index - self._first) * status["workers"] if index != status["engine"] else 0
                )
                answers.append(status | {"engine": index, "rank": status["rank"] + ahead})
        return gauges.merged(answers)

    def describe(self) -> list[Any]:
        return []

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import GaugeMetricFamily

        if not self._expected:
            return
        families = {
            name: GaugeMetricFamily(gauges.PREFIX + name, text)
            for name, text in gauges.GAUGES.items()
        }
        try:
            for name, labels, value in gauges.samples(self._workers(), self._expected):
                own = {"model_name": self._model_name, **labels}
                families[name].add_sample(gauges.PREFIX + name, own, value)
        except Exception:  # say, from a worker with another wheel; vLLM's own metrics must go on
            fix_log.logger.debug("moepad: a worker's status is not understood", exc_info=True)
            return
        yield from families.values()


_collector = Collector()


class _RefreshOnScrape:
    """ASGI middleware. It leaves `send` alone, so it adds nothing to a streamed token."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope.get("path", "").rstrip("/").endswith("/metrics"):
            with suppress(AttributeError):  # a server without an engine, such as a renderer
                await _collector.refresh(scope["app"].state.engine_client)
        await self._app(scope, receive, send)


def _wrap_attach(original: Function) -> Function:
    def attach_router(app: Any, *args: Any, **kwargs: Any) -> Any:
        app.add_middleware(_RefreshOnScrape)
        return original(app, *args, **kwargs)

    return attach_router


def _wrap_registry(original: Function) -> Function:
    def get_prometheus_registry(*args: Any, **kwargs: Any) -> Any:
        registry = original(*args, **kwargs)
        registry.register(_collector)  # a second time changes nothing
        return registry

    return get_prometheus_registry


def _wrap_multiprocess(original: Function) -> Function:
    """With several API servers, the route makes a registry of its own for each scrape."""

    def init(collector: Any, registry: Any, *args: Any, **kwargs: Any) -> None:
        original(collector, registry, *args, **kwargs)
        if registry is not None:
            registry.register(_collector)

    return init


PATCHES = (
    Patch(
        "prometheus_client.multiprocess",
        "MultiProcessCollector.__init__",
        _wrap_multiprocess,
        ("self", "registry"),
    ),
    Patch("vllm.entrypoints.serve.instrumentator.metrics", "attach_router", _wrap_attach, ("app",)),
    Patch("vllm.v1.metrics.prometheus", "get_prometheus_registry", _wrap_registry),
)
