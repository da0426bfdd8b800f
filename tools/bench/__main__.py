import argparse
import json
import sys
from pathlib import Path

from moepad.cli import arguments, output
from moepad.harness.lanes import LANES, find_lane
from moepad.shared.errors import CommandError, Exit
from tools.bench import plan, tables


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.bench", description="Measures what the fixes cost."
    )
    add = parser.add_argument
    add("--lane", choices=LANES, help="default: the most real lane that this machine has")
    add("--pairs", type=arguments.count, default=200, help="timed pairs at each size")
    add(
        "--upstream",
        metavar="PYTHON",
        help="an interpreter with moepad and a vLLM of 0.33 or later",
    )
    add("--counts-only", action="store_true", help="count memory, and time nothing")
    add("--only", nargs="+", choices=plan.ON_REAL_KERNELS, help="time only these, on an NVIDIA GPU")
    add("--json", action="store_true")
    add("--save", type=Path, metavar="FILE", help="write the JSON there too")
    args = parser.parse_args()
    try:
        lane = find_lane(args.lane)
        if args.only:
            found = plan.on_real_kernels(lane, args.only)
        else:
            found = plan.benchmark(lane, max(args.pairs, 2), args.upstream, args.counts_only)
    except CommandError as error:
        print(f"tools.bench: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    if args.json:
        output.print_json(found)
    else:
        print(*tables.lines(found), sep="\n")
    if args.save:
        try:
            args.save.parent.mkdir(parents=True, exist_ok=True)
            args.save.write_text(json.dumps(found))
        except OSError as error:
            print(f"tools.bench: cannot write {args.save}: {error.strerror}", file=sys.stderr)
            return Exit.BAD_INPUT
    return Exit.FINE


if __name__ == "__main__":
    sys.exit(main())
