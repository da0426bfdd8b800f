"""Run as a program: several of moepad's commands, which share one import of vLLM."""

import io
import json
import sys
from contextlib import nullcontext, redirect_stdout

from moepad.audit import revert, status
from moepad.cli.main import main
from moepad.harness.lanes import CPU
from moepad.harness.process.host import Host
from tools.bench import __main__ as bench
from tools.bench import plan

if __name__ == "__main__":
    printed = []
    with Host(CPU) as host:
        status.Host = revert.Host = plan.host_for = lambda *_: nullcontext(host)
        for command in sys.argv[1:]:
            sys.argv = command.split()
            with redirect_stdout(io.StringIO()) as text:
                bench.main() if sys.argv[0] == "bench" else main(sys.argv)
            printed.append(text.getvalue())
    print(json.dumps(printed))
