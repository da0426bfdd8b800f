"""prove's worker, with something made to go wrong. The command itself never runs on stand-ins."""

import os
import signal
import time
from dataclasses import replace

from moepad.harness.oracle import checkpoint
from moepad.prove import routed, worker


def _without(matrix, rows=slice(None), columns=slice(None)):
    """`matrix`, with zeros in those rows and columns."""
    codes = matrix.codes.clone()
    if matrix.zeros is None:
        codes[rows, slice(*(end and end // 2 for end in (columns.start, columns.stop)))] = 0
    else:
        codes[rows, columns] = (codes - matrix.values()).to(codes)[rows, columns]
    return replace(matrix, codes=codes)


def work(rank, folder, tasks, journal, lane, deadline):
    """SABOTAGE names what goes wrong in the routed experts, and the first of 16 columns."""
    if not lane.real:
        from moepad.matrix.standins.install import install

        install("nvidia")
    sabotage, _, number = os.environ.get("SABOTAGE", "").partition(" ")
    run, tensors = slice(int(number or 0), int(number or 0) + 16), checkpoint.expert_tensors

    def spoiled(expert, gated):
        if sabotage == "die":
            os.kill(os.getpid(), signal.SIGSEGV)
        elif sabotage == "hang":
            time.sleep(600)
        elif sabotage == "intermediate":
            expert = expert._replace(down=_without(expert.down, columns=run))
        elif sabotage == "hidden":
            expert = expert._replace(up=_without(expert.up, columns=run))
        elif sabotage == "output":
            expert = expert._replace(down=_without(expert.down, rows=run))
        return tensors(expert, gated)

    checkpoint.expert_tensors = spoiled
    if sabotage == "activation":
        routed.activations.ReferenceActivation.known = False
    worker.work(rank, folder, tasks, journal, lane, deadline)
