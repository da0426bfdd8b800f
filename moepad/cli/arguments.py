"""Reads a command's arguments. No error quotes one that is not ours, since it may be a secret."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from moepad.preflight.text import flag_name
from moepad.shared.text import printable


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))

    def parse_all(self, argv: Sequence[str]) -> Any:
        args, others = self.parse_known_intermixed_args(argv)
        flags = [flag_name(word) for word in argv if word in others and word.startswith("-")]
        if others:
            self.error(f"unrecognized argument {flags[0]}" if flags else "too many arguments")
        return args


def split_ours(parser: Parser, argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our options, and a server's command. `docker run` has a --gpus and a -h of its own."""
    from moepad.preflight.inputs.pasted import docker_span

    dockers = docker_span(argv)
    hidden = [f"\0{word}" if at in dockers else word for at, word in enumerate(argv)]
    ours, flags = parser.parse_known_args(hidden)
    return ours, [word.removeprefix("\0") for word in flags]


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not between 0 and a million seconds")
    return float(text)
