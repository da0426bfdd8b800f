"""Run as a program: several of moepad's commands, which share one import of vLLM."""

import io
import json
import sys
from contextlib import nullcontext, redirect_stdout

from moepad.audit import revert, status
from moepad.bench import __main__ as bench
from moepad.bench import plan
from moepad.cli.main import main
from moepad.matrix.lanes import CPU
from moepad.matrix.process.host import Host

if __name__ == "__main__":
    printed = []
    with Host(CPU) as host:
        status.Host = revert.Host = plan.Host = lambda *_: nullcontext(host)
        for command in sys.argv[1:]:
            sys.argv = command.split()
            with redirect_stdout(io.StringIO()) as text:
                bench.main() if sys.argv[0] == "bench" else main(sys.argv)
            printed.append(text.getvalue())
    print(json.dumps(printed))
