"""Asks a running engine's workers what the fixes did."""

import json
import math
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any

from moepad.matrix import http
from moepad.shared import gauges
from moepad.shared.errors import BadInputError, Exit, UndeterminedError
from moepad.shared.gauges import Worker
from moepad.shared.worker_rpc import METHOD

Rpc = Callable[[str], list[Worker]]
SECONDS = 20.0
_OUR_LINES = re.compile(rb"^%b.*" % gauges.PREFIX.encode(), re.MULTILINE)
_FIX = {"id": str, "hook": str, "problem": str, "layers": int, "effects": [str]}
_WORKER = {"rank": int, "workers": int, "fixes": [_FIX], "zero_fill": {}}
_LATER = {
    "engine": int,
    "padding_bytes": int,
    "guard": {"verdict": str, "proof": str, "findings": [str]},
    "zero_fill_counts": dict.fromkeys(gauges.READINGS, int),
}
_JUDGED = ("clean", "mended", "no-moe-layers")
_CAUSES = {
    401: ": set VLLM_API_KEY to its key",
    404: ": it has no moepad metrics, so the plugin is missing or old. An old one answers if the "
    "server is started with VLLM_SERVER_DEV_MODE=1",
    500: ": its workers may not have loaded the plugin; run `moepad status` in its image",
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

    def rpc(self, method: str) -> list[Worker]:
        code, data = self._request("/collective_rpc", json.dumps({"method": method}).encode())
        if code != 200:
            raise UndeterminedError(f"{self.url} answered {code}{_CAUSES.get(code, '')}")
        try:
            results: list[Worker] = json.loads(data)["results"]
            if not _is_like(results, [{"peers": [{}]}]):
                raise ValueError
            for worker in (*results, *(peer for each in results for peer in each["peers"])):
                _validate(worker)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise UndeterminedError(f"{self.url} did not answer as vLLM does") from None
        return results

    def from_metrics(self) -> list[Worker] | None:
        """None if the server has none of ours."""
        from prometheus_client.parser import text_string_to_metric_families

        code, data = self._request("/metrics")
        lines = _OUR_LINES.findall(data) if code == 200 else []
        try:
            families = text_string_to_metric_families(b"\n".join(lines).decode())
            workers = gauges.workers_from(
                (each.name.removeprefix(gauges.PREFIX), each.labels, each.value)
                for family in families
                for each in family.samples
            )
            for worker in workers:
                _validate(worker)
        except (ValueError, LookupError, OverflowError):
            raise UndeterminedError(f"{self.url} has moepad metrics that make no sense") from None
        return workers if lines else None


def over_http(url: str, api_key: str | None = None) -> Rpc:
    """`collective_rpc` on a server that was started with VLLM_SERVER_DEV_MODE=1."""
    return _Client(url, api_key, 60).rpc


def worker_statuses(rpc: Rpc) -> list[Worker]:
    """Each worker's status, in rank order. `rpc` is `LLM.collective_rpc`, or `over_http(url)`."""
    rpc(METHOD)  # has the other DP engines publish what the second call then returns
    return gauges.merged(rpc(METHOD))


def server_statuses(url: str, api_key: str | None = None, seconds: float = SECONDS) -> list[Worker]:
    """From the metrics. Dev mode adds the layers' names, and is all that older wheels have."""
    client = _Client(url, api_key, seconds)
    client.start_clock()
    workers = client.from_metrics()
    if workers == []:  # no worker has the plugin, and calling a missing method can upset them
        return workers
    try:
        detailed = worker_statuses(client.rpc)
    except UndeterminedError:
        if workers is None:
            raise
        return workers
    return workers if workers and len(workers) > len(detailed) else detailed


def live_exit_code(workers: list[Worker]) -> Exit:
    """Fine only if every worker answered, has every fix, and was judged or measured."""
    guards = [worker.get("guard", {}) for worker in workers]
    broken = any("broken" in (guard.get("verdict"), guard.get("proof")) for guard in guards)
    if broken or any(gauges.readings(worker)["dirty"] for worker in workers):
        return Exit.PROBLEM
    all_on = all(
        worker["fixes"] and all(fix["hook"] == "installed" for fix in worker["fixes"])
        for worker in workers
    )
    complete = workers and all(len(workers) == worker["workers"] for worker in workers)
    judged = all(  # an older wheel has no guard
        not guard or guard["verdict"] in _JUDGED or guard["proof"] == "right" for guard in guards
    )
    return Exit.FINE if all_on and complete and judged else Exit.UNDETERMINED
