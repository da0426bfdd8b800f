"""For the tools whose ranks run a function of this package, which is not installed."""

import os

from moepad.harness.lanes import Lane
from moepad.harness.process.host import Host
from tools import ROOT


def with_checkout() -> dict[str, str]:
    """The variable that lets another process import `tools`."""
    folders = (str(ROOT), os.environ.get("PYTHONPATH"))
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def host_for(lane: Lane) -> Host:
    return Host(lane, with_checkout())
