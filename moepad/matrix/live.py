"""Asks a running engine's workers what the fixes did."""

import json
import urllib.error
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from typing import Any

from moepad.shared.errors import BadInputError, Exit, UndeterminedError
from moepad.shared.worker_rpc import METHOD

Rpc = Callable[[str], list[dict[str, Any]]]


def post(url: str, body: dict[str, Any], timeout: float, **headers: str) -> Any:
    """Straight to the server: a proxy from the environment could not reach a loopback address."""
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json", **headers}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        request, timeout=timeout
    ) as response:
        return json.load(response)


def over_http(url: str, api_key: str | None = None) -> Rpc:
    """`collective_rpc` on a server that was started with VLLM_SERVER_DEV_MODE=1."""
    if not url.startswith(("http://", "https://")):
        raise BadInputError(f"{url!r} is not an http:// or https:// address")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    causes = {
        404: "start it with VLLM_SERVER_DEV_MODE=1, which adds /collective_rpc",
        401: "set VLLM_API_KEY to its key",
        500: "its workers may not have loaded the plugin; run `moepad status` in its image",
    }

    def rpc(method: str) -> list[dict[str, Any]]:
        try:
            answer = post(f"{url.rstrip('/')}/collective_rpc", {"method": method}, 60, **headers)
            results: list[dict[str, Any]] = answer["results"]
            if not all({"rank", "workers", "peers", "fixes"} <= set(r) for r in results):
                raise TypeError
        except urllib.error.HTTPError as error:
            cause = causes.get(error.code, error.reason)
            raise UndeterminedError(f"{url} answered {error.code}: {cause}") from None
        except (OSError, HTTPException) as error:
            raise UndeterminedError(
                f"cannot reach {url}: {getattr(error, 'reason', error)}"
            ) from None
        except (ValueError, KeyError, TypeError):
            raise UndeterminedError(f"{url} did not answer as vLLM does") from None
        return results

    return rpc


def worker_statuses(rpc: Rpc) -> list[dict[str, Any]]:
    """Each worker's ledger, in rank order. `rpc` is `LLM.collective_rpc`, or `over_http(url)`."""
    rpc(METHOD)  # has the other DP engines publish what the second call then returns
    workers = {}
    for answer in rpc(METHOD):
        for worker in (*answer["peers"], answer):
            workers[worker["rank"]] = {key: worker[key] for key in worker if key != "peers"}
    return [workers[rank] for rank in sorted(workers)]


def live_exit_code(workers: list[dict[str, Any]]) -> Exit:
    """A worker cannot tell whether a fix that is off would have been needed."""
    if any(found.startswith("dirty") for w in workers for found in w["zero_fill"].values()):
        return Exit.PROBLEM
    all_on = all(fix["hook"] == "installed" for w in workers for fix in w["fixes"])
    complete = workers and len(workers) == workers[0]["workers"]
    return Exit.FINE if all_on and complete else Exit.UNDETERMINED
