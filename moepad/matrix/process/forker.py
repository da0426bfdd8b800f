"""The process that imports vLLM once and forks every rank, so that a case starts in moments."""

import gc
import os
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection

from moepad.matrix.process.groups import die_with_parent, run_group


def _end_with_client() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGTERM)


def serve(listener: socket.socket, preload: str) -> None:
    # Without this, a client that is killed outright would leave ranks behind.
    threading.Thread(target=_end_with_client, daemon=True).start()
    if preload:
        from moepad.matrix.standins.install import preload_vllm

        preload_vllm(preload == "gpu", "moepad.matrix.worker.observe")
    gc.freeze()  # or each rank's collector would copy the pages that it shares
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with Connection(listener.accept()[0].detach()) as client:
            if os.fork():
                continue
            try:
                die_with_parent()
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                client.send(run_group(client.recv()))
            finally:
                os._exit(0)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
