"""Asks a running engine's workers what the fixes did."""

import json
import urllib.request
from collections.abc import Callable
from typing import Any

from moepad.shared import gauges
from moepad.shared.gauges import Worker
from moepad.shared.worker_rpc import METHOD

Rpc = Callable[[str], list[Worker]]


def post(url: str, body: dict[str, Any], timeout: float, **headers: str) -> Any:
    """Posts straight to the server, since a proxy from the environment could not reach a loopback
    address."""
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json", **headers}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        request, timeout=timeout
    ) as response:
        return json.load(response)


def over_http(url: str) -> Rpc:
    """`collective_rpc` on a server that was started with VLLM_SERVER_DEV_MODE=1."""
    return lambda method: post(f"{url}/collective_rpc", {"method": method}, 60)["results"]


def worker_statuses(rpc: Rpc) -> list[Worker]:
    """Each worker's status, in rank order. `rpc` is `LLM.collective_rpc`."""
    rpc(METHOD)  # has the other DP engines publish what the second call then returns
    return gauges.merged(rpc(METHOD))
