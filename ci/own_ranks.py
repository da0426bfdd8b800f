"""For the scripts whose ranks run a function of this folder."""

import os
from pathlib import Path

from moepad.matrix.lanes import Lane
from moepad.matrix.process.host import Host


def host_for(lane: Lane) -> Host:
    folders = (str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH"))
    return Host(lane, {"PYTHONPATH": os.pathsep.join(filter(None, folders))})
