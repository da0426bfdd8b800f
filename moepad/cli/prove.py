"""`moepad prove`."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

from moepad.cli import arguments, output
from moepad.cli.report_files import ReportFiles
from moepad.preflight.inputs.command import read_command
from moepad.prove import run
from moepad.prove.results import UNKNOWN, WHOLE, Measurement, Proof, Side
from moepad.shared.errors import Exit
from moepad.shared.text import printable

_WORDS = {
    "ok": "right",
    "wrong": "WRONG",
    "nan": "WRONG",
    "error": "CRASHED",
    UNKNOWN: "not measured",
}


def _parser() -> arguments.Parser:
    parser = arguments.Parser(
        prog="moepad prove",
        usage="%(prog)s MODEL [--timeout S] [--json] [--junit FILE] [vllm serve flags]",
        description="Measures whether a model computes right in this layout, on this GPU and this "
        "vLLM: its MoE layers, and the whole model where more is padded. A pass lets the plugin "
        "pad an architecture that is on no list. It needs one GPU and no weights. MODEL and the "
        "flags are as for `check`.",
        epilog="Exit codes, for the side with the plugin: 0 right; 1 wrong, crashed or refused; "
        "2 bad input; 3 no GPU, or a layer that it cannot measure.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--timeout",
        type=arguments.seconds,
        default=run.DEADLINE,
        metavar="S",
        help="for each layer, and each step of the whole model",
    )
    add("--json", action="store_true", help="print the result as JSON")
    add("--junit", type=Path, metavar="FILE", help="also write it as JUnit XML")
    return parser


def _word(layer: Measurement) -> str:
    return "REFUSED" if layer.refused else _WORDS[layer.kind]


def _progress(name: str, side: Side) -> None:
    names = side.contents.names if side.contents else ()
    if side.layers:
        done = len(side.layers)
        output.progress(f"{name} {done}/{len(names)}: {names[done - 1]}: {_word(side.layers[-1])}")
    elif names:
        output.progress(f"{name}: measuring each kind of layer ({len(names)})")


def _whole_progress(step: str) -> None:
    output.progress(f"{WHOLE}: {step}")


def _lines(proof: Proof) -> Iterator[str]:
    yield output.answer(_result(proof), proof.exit_code) + "\n"
    yield f"Model    {proof.source}"
    yield f"Serving  {proof.layout} on {proof.device}"
    yield f"         {output.versions_line(proof.versions)}"
    stocks, notes = proof.stock.by_name(), list(proof.notes)
    for name, plugin in proof.plugin.by_name().items():
        yield f"\n{name}" + (f": {plugin.format}" if plugin.format else "")
        for side, layer in (("stock", stocks.get(name)), ("plugin", plugin)):
            if layer is not None:
                detail = textwrap.shorten(printable(layer.detail), 600)
                text = "; ".join(filter(None, (detail, layer.kernel, f"{layer.seconds:g} s")))
                yield output.wrapped(text, f"  {side:<8}{_word(layer):<14}", 24)
        for fix_id, effects in plugin.effects.items():
            yield output.wrapped(f"{fix_id} took effect: {effects[0]}", " " * 24, 24)
        if plugin.reference == "unsharded":
            notes.append(
                f"the reference lacks the activation of {name}, so it was compared with the "
                "unsharded layer"
            )
    if any(layer.reference in ("plain", "unsharded") for layer in proof.plugin.layers):
        notes.append("each token's experts and their shares come from vLLM's own router")
    if notes:
        yield ""
    yield from (output.wrapped(note, "Note: ", 6) for note in notes)


def _result(proof: Proof) -> str:
    if proof.exit_code == Exit.PROBLEM:
        return "NOT right: do not serve this layout as it is"
    if proof.exit_code == Exit.UNDETERMINED:
        return f"cannot tell: {proof.problem or 'a layer was not measured'}"
    if not proof.plugin.layers:
        return "no MoE layers: nothing to measure"
    if proof.admitted:
        return "right, and admitted: the plugin now pads this config and layout on this install"
    needed = any(layer.exit_code == Exit.PROBLEM for layer in proof.stock.layers)
    return "right, but only with the plugin" if needed else "right"


def main(argv: list[str]) -> int:
    files = ReportFiles.begin([] if {"--help", "-h"} & set(argv) else argv, "--junit")
    args, flags = _parser().parse_known_args(argv)
    command = read_command(None, flags, None)
    output.clean_up_on_sigterm()
    proof = run.prove(command, args.timeout, _progress, _whole_progress)
    code = files.finish("prove", proof.as_report(), proof.exit_code)
    if args.json:
        output.print_json(proof.as_json())
    else:
        print(*_lines(proof), sep="\n")
    return code
