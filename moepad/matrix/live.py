"""Asks a running engine's workers what the fixes did."""

import json
import math
import re
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable
from http.client import responses
from typing import Any

from moepad.matrix import http
from moepad.matrix.protection import Server, worker_exit_code
from moepad.shared import gauges
from moepad.shared.errors import BadInputError, Exit, UndeterminedError, worst
from moepad.shared.gauges import Worker
from moepad.shared.worker_rpc import METHOD

Rpc = Callable[[str], list[Worker]]
SECONDS = 20.0
_MORE_SCRAPES = 15
_VLLM_LINES = re.compile(rb"^vllm:\w+(?<!_bucket)[{ ].*", re.MULTILINE)
_FIX = {"id": str, "hook": str, "problem": str, "layers": int, "effects": [str]}
_WORKER = {"rank": int, "workers": int, "fixes": [_FIX], "zero_fill": {}}
_LATER = {
    "engine": int,
    "padding_bytes": int,
    "dummy_weights": bool,
    "guard": {"verdict": str, "proof": str, "findings": [str]},
    "zero_fill_counts": dict.fromkeys(gauges.READINGS, int),
}
_NO_METRICS = "it has no moepad metrics, so its plugin is missing or old"
_CAUSES = {
    401: ": set VLLM_API_KEY to its key",
    403: ": it, or a proxy before it, does not let this client ask",
    404: ": it has no moepad metrics, so the plugin is missing or old. An old one answers if the "
    "server is started with VLLM_SERVER_DEV_MODE=1",
    500: ": the server's log has the cause",
}


def post(url: str, body: dict[str, Any], timeout: float, **headers: str) -> Any:
    """Straight to the server: a proxy from the environment could not reach a loopback address."""
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json", **headers}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        request, timeout=timeout
    ) as response:
        return json.load(response)


def _is_like(value: Any, like: Any) -> bool:
    if isinstance(like, dict):
        return isinstance(value, dict) and all(_is_like(value.get(k), v) for k, v in like.items())
    if isinstance(like, list):
        return isinstance(value, list) and all(_is_like(each, like[0]) for each in value)
    return type(value) is like and (like is not int or 0 <= value < 2**63)


def _validate(worker: Any) -> None:
    """Raises ValueError. Older wheels send none of the later fields."""
    if not _is_like(worker, _WORKER) or not worker["fixes"] or worker["rank"] >= worker["workers"]:
        raise ValueError
    if not all(_is_like(worker[name], like) for name, like in _LATER.items() if name in worker):
        raise ValueError
    for found in worker["zero_fill"].values():
        if not isinstance(found, str) or found.partition(":")[0] not in gauges.READINGS:
            raise ValueError


class _Client:
    def __init__(self, url: str, api_key: str | None, seconds: float) -> None:
        self.url, key = http.base_url(url), (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise BadInputError("VLLM_API_KEY holds a character that no HTTP header can")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._seconds, self._end = seconds, math.inf

    def start_clock(self) -> None:
        """From now on, the time is for all requests together."""
        self._end = time.monotonic() + self._seconds

    def _request(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        left = max(min(self._seconds, self._end - time.monotonic()), 0.1)
        headers = {"Content-Type": "application/json", **self._headers}
        code, data = http.request(self.url + path, body, headers, left)
        if 300 <= code < 400:
            raise UndeterminedError(
                f"{self.url} answered {code}, a redirect, which is not followed: name the server "
                "itself"
            )
        return code, data

    def _failure(self, path: str, code: int) -> UndeterminedError:
        status = f"{code} {responses.get(code, '')}".strip()
        return UndeterminedError(f"{self.url}{path} answered {status}{_CAUSES.get(code, '')}")

    def rpc(self, method: str) -> list[Worker]:
        code, data = self._request("/collective_rpc", json.dumps({"method": method}).encode())
        if code != 200:
            raise self._failure("/collective_rpc", code)
        try:
            results: list[Worker] = json.loads(data)["results"]
            if not _is_like(results, [{"peers": [{}]}]):
                raise ValueError
            for worker in (*results, *(peer for each in results for peer in each["peers"])):
                _validate(worker)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise UndeterminedError(f"{self.url} did not answer as vLLM does") from None
        return results

    def from_metrics(self) -> list[Server]:
        from prometheus_client.parser import text_string_to_metric_families

        code, data = self._request("/metrics")
        if code not in (200, 404):
            raise self._failure("/metrics", code)
        lines = _VLLM_LINES.findall(data) if code == 200 else []
        try:
            families = text_string_to_metric_families(b"\n".join(lines).decode())
            return _servers([(x.name, x.labels, x.value) for f in families for x in f.samples])
        except (ValueError, LookupError, OverflowError):
            raise UndeterminedError(f"{self.url} has metrics that make no sense") from None


def _name(labels: gauges.Labels, before: int) -> str:
    """`before` counts the earlier servers with the same labels."""
    rest = dict(sorted(labels))
    words = [rest.pop("model_name", ""), *(f"{k}={v}" for k, v in rest.items())]
    return " ".join([*words, f"({before + 1})"] if before else words).strip()


def _servers(samples: list[gauges.Sample]) -> list[Server]:
    """Raises ValueError or LookupError. A proxy may put many servers in one answer."""
    ours = gauges.by_server(
        (name.removeprefix(gauges.PREFIX), labels, value)
        for name, labels, value in samples
        if name.startswith(gauges.PREFIX)
    )
    servers = []
    for (labels, before), own in ours.items():
        servers.append(Server(_name(labels, before), gauges.workers_from(own)))
        for worker in servers[-1].workers:
            _validate(worker)
    # vLLM's own series have more labels, such as a request's `finished_reason`.
    keys = {"model_name", *(key for labels, _ in ours for key, _ in labels)}
    series = Counter((name, frozenset(labels.items())) for name, labels, _ in samples)
    replicas: dict[gauges.Labels, int] = {}
    for (name, every), times in series.items():
        labels = frozenset(each for each in every if each[0] in keys)
        if "model_name" in dict(labels) and not name.startswith(gauges.PREFIX):
            replicas[labels] = max(times, replicas.get(labels, 0))  # each repeats the series
    for labels, count in replicas.items():
        if lacking := [before for before in range(count) if (labels, before) not in ours]:
            servers.append(Server(_name(labels, lacking[0]), [], _NO_METRICS))
    return servers


def over_http(url: str, api_key: str | None = None) -> Rpc:
    """`collective_rpc` on a server that was started with VLLM_SERVER_DEV_MODE=1."""
    return _Client(url, api_key, 60).rpc


def worker_statuses(rpc: Rpc) -> list[Worker]:
    """Each worker's status, in rank order. `rpc` is `LLM.collective_rpc`, or `over_http(url)`."""
    rpc(METHOD)  # has the other DP engines publish what the second call then returns
    return gauges.merged(rpc(METHOD))


def _other_replica(client: _Client) -> list[Server]:
    """Behind a load balancer each scrape reaches one replica. Empty if none of them objects."""
    for _ in range(_MORE_SCRAPES):
        found = client.from_metrics() or [Server("", [], _NO_METRICS)]
        if others := [each for each in found if each.objections]:
            return [each._replace(name=f"{each.name} (another replica)".strip()) for each in others]
    return []


def ask_servers(url: str, api_key: str | None = None, seconds: float = SECONDS) -> list[Server]:
    """From the metrics. Dev mode adds the layers' names, and is all that older wheels have."""
    client = _Client(url, api_key, seconds)
    client.start_clock()
    servers = client.from_metrics()
    if servers and not any(server.objections for server in servers):
        servers += _other_replica(client)
    has_metrics = any(server.silence != _NO_METRICS for server in servers)
    if has_metrics and not any(server.workers for server in servers):
        return servers  # no worker has the plugin, and calling a missing method can upset them
    try:
        detailed = worker_statuses(client.rpc)
    except UndeterminedError:
        if not has_metrics:
            raise
        return servers
    if len(servers) > 1:  # the call has reached one of them, and does not say which
        sound = all(worker_exit_code(worker) is Exit.FINE for worker in detailed)
        return servers if sound else [*servers, Server("that answered /collective_rpc", detailed)]
    return [(servers[0] if servers else Server("", [])).with_details(detailed)]


def workers_of(servers: list[Server]) -> list[Worker]:
    return [worker | {"server": server.name} for server in servers for worker in server.workers]


def server_statuses(url: str, api_key: str | None = None, seconds: float = SECONDS) -> list[Worker]:
    """The workers that answered. `ask_servers` also has the servers with none."""
    return workers_of(ask_servers(url, api_key, seconds))


def live_exit_code(workers: list[Worker]) -> Exit:
    """Fine only if every worker answered, has every fix that it may need, and was judged."""
    by_name: dict[str, list[Worker]] = {}
    for worker in workers:
        by_name.setdefault(worker.get("server", ""), []).append(worker)
    return worst(Server(*each).exit_code for each in (by_name or {"": []}).items())
