"""`moepad check`."""

import argparse
import json

from moepad.cli.check_text import render
from moepad.preflight import check
from moepad.preflight.inputs.gpus import NAMES


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="moepad check",
        usage="%(prog)s MODEL [--gpu NAME] [--vllm VERSION] [--gpus N] [--json] [vllm serve flags]",
        description="Find MoE padding faults from a model's config, before any weights load. "
        "MODEL is a folder, a config.json or a Hub id. Paste your `vllm serve` flags as they are, "
        "and set vLLM's variables as the server has them.",
        epilog="Exit codes: 0 no error, or the plugin mends them all; 1 an error is left; "
        "2 bad input; 3 not modelled, or could not be determined here.",
        allow_abbrev=False,  # vLLM has --gpu-memory-utilization.
    )
    parser.add_argument("--gpu", metavar="NAME", help=f"{NAMES} (default: this machine's)")
    parser.add_argument("--vllm", metavar="VERSION", help="default: the installed release")
    parser.add_argument("--gpus", metavar="N", type=int, help="rank every layout of N GPUs")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


def main(argv: list[str]) -> int:
    ours, flags = _parser().parse_known_args(argv)
    report = check(None, flags, gpu=ours.gpu, vllm=ours.vllm, gpus=ours.gpus)
    print(json.dumps(report.to_json(), indent=2) if ours.json else render(report))
    return report.exit_code
