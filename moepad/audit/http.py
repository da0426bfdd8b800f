"""One request to a server that is not trusted: no redirect, and bounds on size and total time."""

import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from moepad.shared.errors import BadInputError, UndeterminedError

MOST_BYTES = 32 * 2**20


def base_url(url: str) -> str:
    """The server's root, also from the address that its OpenAI clients or Prometheus are given."""
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if (
        not usable
        or not (url.strip().isascii() and url.strip().isprintable())
        or " " in url.strip()
    ):
        raise BadInputError("--url is not an http:// or https:// address")
    if parts.username is not None:
        raise BadInputError("the address holds a user name: pass the key in VLLM_API_KEY instead")
    path = parts.path.rstrip("/").removesuffix("/metrics").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"


def request(
    url: str, body: bytes | None, headers: Mapping[str, str], seconds: float
) -> tuple[int, bytes]:
    """The status and the body. Straight to the server: a proxy could not reach a loopback address.

    It runs in a thread, since a socket's own timeout starts again with every byte that drips in.
    """
    parts = urlsplit(url)
    kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    connection = kind(parts.netloc, timeout=seconds + 1)
    outcome: list[tuple[int, bytes] | Exception] = []

    def exchange() -> None:
        try:
            connection.request("GET" if body is None else "POST", parts.path, body, dict(headers))
            with connection.getresponse() as response:
                data = response.read(MOST_BYTES + 1)
                if response.length and len(data) <= MOST_BYTES:
                    raise HTTPException("its answer was cut short")
                outcome.append((response.status, data))
        except (OSError, HTTPException, ValueError) as error:
            outcome.append(error)
        finally:
            connection.close()

    thread = threading.Thread(target=exchange, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome:
        with suppress(OSError, AttributeError):
            connection.sock.shutdown(socket.SHUT_RDWR)
        raise UndeterminedError(f"{url} did not finish its answer within {seconds:.0f} s")
    if isinstance(outcome[0], Exception):
        raise UndeterminedError(f"cannot reach {url}: {ascii(str(outcome[0]))[1:-1][:200]}")
    if len(outcome[0][1]) > MOST_BYTES:
        raise UndeterminedError(f"{url} answered with over {MOST_BYTES // 2**20} MiB")
    return outcome[0]
