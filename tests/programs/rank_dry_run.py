"""vLLM's own launchers with the dry run on, watched from inside their process."""

import json
import os
import runpy
import sys
from importlib import import_module

import rank_engine

from moepad.shared.settings import DRY_RUN

_WATCHED = ("socket.bind", "os.fork")


def flags(rank, scratch):
    """The settings of `rank_engine.serve`, as an operator would write them."""
    import torch

    gpu = torch.cuda.is_available()
    given = rank_engine._on_one_gpu(0, False) if gpu else rank_engine._on_the_cpu()
    given |= {"dtype": "bfloat16", "kv_cache_memory_bytes": 2**26}
    words = ["--skip-tokenizer-init", "--max-model-len=128", "--max-num-seqs=4"]
    for name, value in given.items():
        text = json.dumps(value) if isinstance(value, dict) else value
        words.append(f"--{name.replace('_', '-')}" + f"={text}" * (value is not True))
    return words


def launch(rank, scratch, launcher, model, words):
    """The exit code, and what it did that a dry run must not do."""
    import torch

    done = []

    def watch(event, args):
        if event in _WATCHED:
            done.append(f"{event} {args}")

    os.environ[DRY_RUN], code = "1", None
    sys.argv = list(
        map(str, [*launcher, *model, *flags(rank, scratch), "--host=127.0.0.1", *words])
    )
    import_module("urllib3")  # which binds to loopback as it is imported, to see if IPv6 works
    sys.addaudithook(watch)
    try:
        runpy.run_module(launcher[0], run_name="__main__")
    except SystemExit as end:
        code = end.code
    if torch.cuda.is_available() and torch._C._cuda_hasPrimaryContext(0):
        done.append("made a CUDA context")
    return code, done


def what_only_a_device_can_do(rank, scratch):
    """The verdict on a constructor that reads a weight back, and on one with a plain mistake."""
    import torch

    from moepad.guard.dry_run import outcome
    from moepad.harness import meta_build

    found = []
    for step in (lambda: torch.empty(8, device="cuda").sum().item(), lambda: torch.zeros(-1)):
        try:
            with meta_build.without_weights():
                step()
        except RuntimeError as error:
            found.append(outcome.of_build(error, rank, is_draft=False).verdict)
    return found


def move_a_module(rank, scratch):
    import torch

    from moepad.harness import meta_build

    with meta_build.without_a_context(), meta_build.without_weights():
        torch.cuda.set_stream(torch.cuda.Stream())
        torch.Stream(device="cuda").synchronize()
        moved = torch.nn.Linear(512, 512).to(device=torch.device("cuda"), dtype=torch.bfloat16)
    return moved.weight.is_meta, str(moved.weight.dtype), meta_build.holds_a_context()
