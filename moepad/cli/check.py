"""`moepad check`."""

import argparse
import json
import os
import re
from contextlib import suppress
from itertools import product
from typing import Any

from moepad.cli import arguments, output
from moepad.cli.check_text import render, render_rows
from moepad.preflight.api import judge
from moepad.preflight.findings.report import Report
from moepad.preflight.fleet import Row, check_all, read_launches, with_models, worst_exit
from moepad.preflight.inputs.command import read_command
from moepad.preflight.inputs.gpus import NAMES, UnknownGpuError, resolve_gpu
from moepad.preflight.releases import resolve_release
from moepad.preflight.text import flag_name, plain
from moepad.shared.errors import BadInputError, UndeterminedError


def _listed(text: str) -> list[str]:
    """In `NVIDIA B200, 183359 MiB`, as nvidia-smi prints it, the size belongs to the name."""
    return [each.strip() for each in re.split(r",(?!\s*[\d.]+\s*[MG]i?B\b)", text)]


def _model_path(text: str) -> tuple[str, str]:
    inside, _, here = text.partition("=")
    if not inside or not here:
        raise argparse.ArgumentTypeError(f"'{plain(text, 200)}' is not IN_CONTAINER=HERE")
    here = os.path.abspath(os.path.expanduser(here))
    if not os.path.exists(here):
        raise argparse.ArgumentTypeError(f"{plain(here, 200)}: no such file or folder")
    return os.path.normpath(inside), here


def _parser() -> arguments.Parser:
    parser = arguments.Parser(
        prog="moepad check",
        usage="%(prog)s (MODEL [vllm serve flags] | COMMAND | --from FILE...) [options]",
        description="Find MoE padding faults from a model's config, before any weights load. "
        "MODEL is a folder, a config.json or a Hub id. Paste your flags or whole command as they "
        "are, and set vLLM's variables as the server has them.",
        epilog="Exit codes: 0 no fault, or the plugin mends them all; 1 a fault is left; "
        "2 bad input; 3 not established.",
        allow_abbrev=False,  # vLLM has --gpu-memory-utilization.
    )
    add = parser.add_argument
    lists: dict[str, Any] = {"type": _listed, "action": "extend", "default": []}
    add("--gpu", metavar="NAME,...", help=f"{NAMES} (default: this machine's)", **lists)
    add("--vllm", metavar="VERSION,...", help="default: the image's, or the installed one", **lists)
    add("--gpus", metavar="N", type=int, help="rank every layout of N GPUs")
    add(
        "--from",
        dest="files",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="Kubernetes, Compose, systemd or shell files, in place of MODEL; - is stdin",
    )
    add(
        "--model-path",
        type=_model_path,
        action="append",
        default=[],
        metavar="IN_CONTAINER=HERE",
        help="where this machine has the config of a model that is only in the container",
    )
    add("--strict", action="store_true", help="also exit 1 on a warning that the plugin leaves")
    add("--verbose", action="store_true", help="show mended findings in full, and every layout")
    add("--json", action="store_true", help="print the report as JSON")
    return parser


def _rows(ours: argparse.Namespace, flags: list[str]) -> list[Row]:
    for release in ours.vllm:
        resolve_release(release)
    for gpu in ours.gpu:
        with suppress(UnknownGpuError):
            resolve_gpu(gpu)
    paths = dict(ours.model_path)
    if ours.files:
        if flags:
            raise BadInputError(
                f"--from takes the flags from its files: drop {flag_name(flags[0])}"
            )
        found = read_launches(ours.files, os.environ)
        launches = (each._replace(place=with_models(each.place, paths)) for each in found)
        return list(check_all(launches, ours.gpu, ours.vllm, ours.gpus))
    try:
        command, rows = read_command(None, flags, None), []
    except UndeterminedError as error:
        return [Row("the command", Report("the command", unreadable=str(error)), error)]
    command = command._replace(place=with_models(command.place, paths))
    for gpu, release in product(ours.gpu or [None], ours.vllm or [None]):
        try:
            report = judge(command, gpu, release, ours.gpus)
            rows.append(Row(report.source, report))
        except UndeterminedError as error:
            if not ours.json:
                raise
            name = plain(command.source(), 200)
            rows.append(Row(name, Report(name, unreadable=str(error)), error))
    return rows


def main(argv: list[str]) -> int:
    ours, flags = arguments.split_ours(_parser(), argv)
    rows = _rows(ours, flags)
    code = worst_exit(rows, ours.strict)
    if len(rows) == 1 and (error := rows[0].error):
        where = f"{rows[0].name}: " if ours.files else ""
        output.progress(f"moepad check: {where}{error}")
        if rows[0].verdict == "bad-input" or not ours.json:
            return code
    if ours.json:
        # The worst row's fields stand at the top. Of repeated flags, as is usual, the last wins.
        judged = [row for row in rows if row.verdict != "no-server"]
        tied = [row for row in judged if row.exit_code(ours.strict) == code]
        worst = tied[0] if ours.files else tied[-1]
        top = worst.report.to_json() | {"verdict": worst.verdict}
        many = {"deployments": [row.to_json() for row in rows]} if ours.files or rows[1:] else {}
        print(json.dumps(top | many, indent=2))
    else:
        print(
            render(rows[0].report, code, ours.verbose)
            if len(rows) == 1
            else render_rows(rows, code)
        )
    return code
