"""prove's worker with the cpu lane's stand-ins. The command itself never runs on them."""

import os
import signal
import time

from moepad.matrix.standins.install import install
from moepad.prove import routed, worker


def work(*args):
    """SABOTAGE names something to go wrong in the routed experts."""
    install(os.environ.get("VENDOR", "nvidia"))
    sabotage, _, number = os.environ.get("SABOTAGE", "").partition(" ")
    load = routed.RoutedExperts.load

    def spoiled(subject):
        load(subject)
        experts = subject.modules()[-1].routed_experts
        if sabotage == "die":
            os.kill(os.getpid(), signal.SIGSEGV)
        elif sabotage == "hang":
            time.sleep(600)
        elif sabotage == "intermediate":
            experts.w2_weight[:, :, int(number) // 2 :][:, :, :8] = 0
        elif sabotage == "hidden":
            experts.w13_weight[:, :, int(number) // 2 :][:, :, :8] = 0
        elif sabotage == "output":
            experts.w2_weight[:, int(number) :][:, :16] = 0

    routed.RoutedExperts.load = spoiled
    if sabotage == "activation":
        routed.activations.Activation.known = False
    worker.work(*args)
