"""The process that imports vLLM once and forks every rank, so that a case starts in moments."""

import gc
import os
import pkgutil
import signal
import socket
import sys
import threading
from importlib import import_module
from multiprocessing.connection import Connection

from moepad.harness.process.groups import die_with_parent, run_group

_WORKER = "moepad.matrix.worker.observe"
_WITH_STAND_INS = "moepad.matrix.standins.install:preload_vllm"
_ON_A_GPU = {
    "real": (_WORKER, "vllm.model_executor.model_loader", "vllm.model_executor.models.gpt_oss"),
    # What the ranks can share before vLLM's own modules read a case's variables.
    "libraries": ("vllm.env_override", "torch._inductor.lowering", "transformers.modeling_utils"),
}


def _end_with_client() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGTERM)


def _preload_real(modules: tuple[str, ...]) -> None:
    """Importing vLLM may touch the GPU, and then no fork can use it. If so, start again without."""
    import torch

    for name in modules:
        import_module(name)
    if not (child := os.fork()):
        try:
            os._exit(int(torch.zeros(1, device="cuda").item()))
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        os.execv(
            sys.executable, [sys.executable, "-m", "moepad.harness.process.forker", sys.argv[1], ""]
        )


def serve(listener: socket.socket, preload: str) -> None:
    # Without this, a client that is killed outright would leave ranks behind.
    threading.Thread(target=_end_with_client, daemon=True).start()
    gc.disable()  # imports make little garbage, and looking for it takes a fifth of their time
    if preload in _ON_A_GPU:
        _preload_real(_ON_A_GPU[preload])
    elif ":" in preload:
        pkgutil.resolve_name(preload)()
    elif preload:
        pkgutil.resolve_name(_WITH_STAND_INS)(preload == "gpu", _WORKER)
    gc.freeze()  # or each rank's collector would copy the pages that it shares
    gc.enable()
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
