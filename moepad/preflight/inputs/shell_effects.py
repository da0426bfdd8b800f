"""What a shell statement may change, and what the commands that find a script's folder print."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from moepad.preflight.inputs.place import Place
from moepad.preflight.inputs.programs import SETTERS
from moepad.preflight.inputs.syntax import ASSIGNS_IN_ARITHMETIC, Node, text_of

SET_UNASKED = ("REPLY", "OPTARG", "OPTIND", "MAPFILE")
"""What `read`, `getopts` and `mapfile` set without naming it."""
_NAME = re.compile(r"(?<![\w$-])(?<!\$\{)[A-Za-z_]\w*")
_ASSIGNED_DEFAULT = re.compile(r"\$\{(\w+):?=")
_DECLARATIONS = ("declaration_command", "unset_command")
_LONGEST_TRIMMED = 1000


def names_in(text: str) -> list[str]:
    """Every word that could name a variable, but for those that are only read."""
    return _NAME.findall(text)


def may_set(statement: Node, functions: Mapping[str, Node]) -> Iterator[str]:
    """The variables that it may assign, in the functions that it calls too. Among them are the
    words `export`, `unset`, `shift` and `set`, if it has those."""
    waiting, functions = [statement], dict(functions)
    while waiting:
        node = waiting.pop()
        waiting += node.named_children
        kind = node.type
        if kind == "variable_assignment":
            yield text_of(node.children[0]).partition("[")[0]
        elif kind == "for_statement":
            yield text_of(node.children[1])
        elif kind == "expansion":
            yield from _ASSIGNED_DEFAULT.findall(text_of(node))
        elif kind in _DECLARATIONS:
            yield from names_in(text_of(node))
        elif kind == "command":
            name = text_of(node.child_by_field_name("name") or "")
            if name in functions:
                waiting.append(functions.pop(name))
            elif SETTERS.match(text := text_of(node)[text_of(node).find(name) :]):
                yield from (*names_in(text), *SET_UNASKED)
        elif kind == "c_style_for_statement":
            yield from names_in(text_of(node).partition("))")[0])
        elif node.children and node.children[0].type in ("((", "$((", "$["):
            yield from (
                names_in(text_of(node)) if ASSIGNS_IN_ARITHMETIC.search(text_of(node)) else ()
            )


def trimmed(value: str, operator: str, pattern: str) -> str | None:
    """`${value%pattern}`, and likewise `%%`, `#` and `##`. None if that is not known."""
    if re.search(r"[$`\\\"'(\[]", pattern) or len(value) > _LONGEST_TRIMMED:
        return None
    lengths = range(len(value) + 1)
    for length in reversed(lengths) if len(operator) == 2 else lengths:
        cut = length if operator[0] == "#" else len(value) - length
        head, tail = value[:cut], value[cut:]
        gone, kept = (head, tail) if operator[0] == "#" else (tail, head)
        if fnmatchcase(gone, pattern):
            return kept
    return value


def printed_by(commands: Sequence[Sequence[str]], place: Place) -> str | None:
    """The output of `dirname`, `realpath` and the like, or of `cd FOLDER && pwd`. None for any
    other commands, and where it depends on the folder that the script was started in."""
    if "$" in "".join(word for words in commands for word in words):
        return None
    match [[word for word in words if word != "--"] for words in commands]:
        case [["dirname", path]]:
            return os.path.dirname(path.rstrip("/")) or ("/" if path.startswith("/") else ".")
        case [["basename", path]]:
            return os.path.basename(path.rstrip("/"))
        case [["realpath", path]] | [["readlink", "-f" | "-e", path]]:
            resolve = os.path.realpath if place.image is None else os.path.normpath
        case [["cd", path] | ["cd", "-P", path], ["pwd"] | ["pwd", "-P"]]:
            resolve = os.path.normpath
        case _:
            return None
    if place.image is None:
        path = os.path.abspath(place.folder / path)
    return resolve(path) if os.path.isabs(path) else None
