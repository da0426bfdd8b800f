"""Asks the servers at an address what their workers' fixes did: `moepad status --url`."""

import json
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from http.client import responses
from typing import Any, TextIO, cast

from moepad.audit import http
from moepad.audit.protection import ServerStatus, worker_exit_code
from moepad.matrix.live import worker_statuses
from moepad.shared import gauges
from moepad.shared.errors import BadInputError, Exit, UndeterminedError
from moepad.shared.gauges import Worker

SECONDS = 20.0
_MORE_SCRAPES = 15
_LONGEST_LINE = 2**14
_VLLM_LINES = re.compile(rb"^vllm:\w+(?<!_bucket)[{ ].*", re.MULTILINE)
_FIX = {"id": str, "hook": str, "problem": str, "layers": int, "effects": [str]}
_WORKER = {
    "rank": int,
    "workers": int,
    "engine": int,
    "fixes": [_FIX],
    "zero_fill": {},
    "padding_bytes": int,
    "dummy_weights": bool,
    "guard": {"verdict": str, "proof": str, "findings": [str]},
}
_NO_METRICS = "it has no moepad metrics, so the plugin is not loaded there"
_CAUSES = {
    401: ": set VLLM_API_KEY to its key",
    403: ": it, or a proxy before it, does not let this client ask",
    500: ": the server's log has the cause",
}


def _is_like(value: Any, like: Any) -> bool:
    if isinstance(like, dict):
        return isinstance(value, dict) and all(_is_like(value.get(k), v) for k, v in like.items())
    if isinstance(like, list):
        return isinstance(value, list) and all(_is_like(each, like[0]) for each in value)
    return type(value) is like and (like is not int or 0 <= value < 2**63)


def _validate(worker: Any) -> None:
    """Raises ValueError."""
    if not _is_like(worker, _WORKER) or not worker["fixes"] or worker["rank"] >= worker["workers"]:
        raise ValueError
    if not all(_is_like(count, int) for count in worker.get("zero_fill_counts", {}).values()):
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
        self._seconds, self._end = seconds, time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        """The time is for all requests together, and for reading their answers."""
        return self._end - time.monotonic()

    def _in_time(self, lines: Iterable[bytes]) -> Iterator[str]:
        for line in lines:
            if len(line) > _LONGEST_LINE:  # the parser cannot be stopped within one
                raise ValueError
            if self.seconds_left < 0:
                raise UndeterminedError(
                    f"the metrics of {self.url} could not be read within {self._seconds:g} s"
                )
            yield line.decode()

    def _request(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        left = max(self.seconds_left, 0.1)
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
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise UndeterminedError(f"{self.url} did not answer as vLLM does") from None
        return results

    def from_metrics(self) -> list[ServerStatus]:
        from prometheus_client.parser import text_fd_to_metric_families

        code, data = self._request("/metrics")
        if code not in (200, 404):
            raise self._failure("/metrics", code)
        lines = _VLLM_LINES.findall(data) if code == 200 else []
        try:
            families = text_fd_to_metric_families(cast(TextIO, self._in_time(lines)))
            return _servers([(x.name, x.labels, x.value) for f in families for x in f.samples])
        except (ValueError, LookupError, OverflowError):
            raise UndeterminedError(
                f"{self.url} has metrics that this moepad cannot read. Ask it with the version "
                "that the server has"
            ) from None


def _name(labels: gauges.Labels, before: int) -> str:
    """`before` counts the earlier servers with the same labels."""
    rest = dict(sorted(labels))
    words = [rest.pop("model_name", ""), *(f"{k}={v}" for k, v in rest.items())]
    return " ".join([*words, f"({before + 1})"] if before else words).strip()


def _servers(samples: list[gauges.Sample]) -> list[ServerStatus]:
    """Raises ValueError or LookupError. A proxy may put many servers in one answer."""
    ours = gauges.by_server(
        (name.removeprefix(gauges.PREFIX), labels, value)
        for name, labels, value in samples
        if name.startswith(gauges.PREFIX)
    )
    servers = []
    for (labels, before), own in ours.items():
        servers.append(ServerStatus(_name(labels, before), gauges.workers_from(own)))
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
            servers.append(ServerStatus(_name(labels, lacking[0]), [], _NO_METRICS))
    return servers


def _other_replica(client: _Client, seconds: float) -> list[ServerStatus]:
    """Behind a load balancer each scrape reaches one replica. Empty if none of them objects."""
    for _ in range(_MORE_SCRAPES):
        if client.seconds_left < seconds / 2:
            break
        found = client.from_metrics() or [ServerStatus("", [], _NO_METRICS)]
        if others := [each for each in found if each.objections]:
            return [each._replace(name=f"{each.name} (another replica)".strip()) for each in others]
    return []


def ask_servers(
    url: str, api_key: str | None = None, seconds: float = SECONDS
) -> list[ServerStatus]:
    """Reads each server's state from the metrics. A server in dev mode adds its layers' names and
    its log's lines."""
    client = _Client(url, api_key, seconds)
    servers = client.from_metrics() or [ServerStatus("", [], _NO_METRICS)]
    if not any(server.objections for server in servers):
        servers += _other_replica(client, seconds)
    if not any(server.workers for server in servers):
        return servers  # no worker has the plugin, and calling a missing method can upset them
    try:
        detailed = worker_statuses(client.rpc)
    except UndeterminedError:
        return servers
    if len(servers) > 1:  # the call has reached one of them, and does not say which
        sound = all(worker_exit_code(worker) is Exit.FINE for worker in detailed)
        return (
            servers
            if sound
            else [*servers, ServerStatus("that answered /collective_rpc", detailed)]
        )
    return [servers[0].with_details(detailed)]


def workers_of(servers: list[ServerStatus]) -> list[Worker]:
    return [worker | {"server": server.name} for server in servers for worker in server.workers]
